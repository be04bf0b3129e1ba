"""HTTP on the engine's socket."""

import io
import json
import re
import socket
import socketserver
import threading
from contextlib import suppress
from dataclasses import replace
from http import HTTPStatus
from typing import Any
from urllib.parse import parse_qsl, unquote

from .api import Api
from .description import Description, Violation
from .messages import Answer, Hijack, Refusal, Request, Stream


class Server(socketserver.ThreadingUnixStreamServer):
    daemon_threads = True
    request_queue_size = 1024

    def __init__(self, path: str, api: Api) -> None:
        self.api = api
        self.description = Description(api.folder / "swagger.json")
        self.connections: set[socket.socket] = set()
        self.door = threading.Lock()  # New requests wait while it is held, as on a socket that systemd keeps.
        super().__init__(path, Handler)

    def hang_up_on_all(self) -> None:
        for connection in list(self.connections):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


class Handler(socketserver.StreamRequestHandler):
    server: Server

    def handle(self) -> None:
        with self.server.door:
            self.server.connections.add(self.connection)
        try:
            with suppress(ConnectionError):
                if request_line := self.rfile.readline().decode().split():
                    answer = self._answer(*request_line[:2])
                    self._send(replace(answer, content=None) if request_line[0] == "HEAD" else answer)
        finally:
            self.server.connections.discard(self.connection)

    def _answer(self, method: str, target: str) -> Answer | Stream | Hijack:
        lines = iter(lambda: self.rfile.readline().decode().strip(), "")
        headers = {name.lower(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
        content, is_archive = self._read_body(headers), method == "PUT"
        version, path, query = re.fullmatch(r"(?:/v([\d.]+))?([^?]*)\??(.*)", target).groups()
        request = Request(
            dict(parse_qsl(query, keep_blank_values=True)),
            (io.BytesIO if is_archive else json.loads)(content) if content else None,
            headers.get("x-registry-auth"),
        )
        try:
            if content and not is_archive and headers.get("content-type") != "application/json":
                raise Violation("the body is not declared as JSON")
            self.server.api.check_version(version)
            name, values = self.server.description.check(method, unquote(path), request.query, request.body)
            return self.server.api.operation(name)(request, *values)
        except Violation as violation:
            with (self.server.api.folder / "violations").open("a") as file:
                print(f"{method} {target}: {violation}", file=file)
            return Answer(400, {"message": f"Against the API's description: {violation}"})
        except Refusal as refusal:
            return Answer(refusal.status, {"message": str(refusal)})

    def _read_body(self, headers: dict[str, str]) -> bytes:
        if headers.get("transfer-encoding") != "chunked":
            return self.rfile.read(int(headers.get("content-length", 0)))
        chunks = []
        while size := int(self.rfile.readline() or b"0", 16):
            chunks.append(self.rfile.read(size))
            self.rfile.readline()
        self.rfile.readline()
        return b"".join(chunks)

    def _send(self, answer: Answer | Stream | Hijack) -> None:
        if isinstance(answer, Hijack):
            self._send_head(200, {"Content-Type": answer.content_type})
            answer.serve(self.connection)
            return
        if isinstance(answer, Answer):
            self._send_head(answer.status, {"Content-Type": "application/json", **answer.headers})
            if answer.content is not None:
                self._send_piece(answer.content)
            return
        self._send_head(200, {"Content-Type": answer.content_type, **answer.headers})
        for piece in answer.pieces:
            self._send_piece(piece)

    def _send_head(self, status: int, headers: dict[str, str]) -> None:
        lines = [f"{name}: {value}" for name, value in headers.items()]
        head = "\r\n".join([f"HTTP/1.0 {status} {HTTPStatus(status).phrase}", *lines, "", ""])
        self.wfile.write(head.encode())

    def _send_piece(self, piece: Any) -> None:
        self.wfile.write(piece if isinstance(piece, bytes) else json.dumps(piece).encode() + b"\r\n")
