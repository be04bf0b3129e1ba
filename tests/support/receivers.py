"""An HTTP server on loopback that keeps what is posted to it, and answers as the test says."""

import json
import threading
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass(frozen=True)
class Posted:
    path: str
    headers: object
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


def answer(status=200, body=b"", **headers):
    def respond(handler):
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        handler.send_response(status)
        for name, value in {"Content-Length": len(content), **headers}.items():
            handler.send_header(name.replace("_", "-"), value)
        handler.end_headers()
        handler.wfile.write(content)

    return respond


def hang(handler):
    handler.server.released.wait()
    answer()(handler)


def stream(start, part, pause=0.0):
    """An answer without end."""

    def respond(handler):
        handler.wfile.write(start)
        while not handler.server.released.wait(pause):
            handler.wfile.write(part)

    return respond


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.posted = Posted(self.path, self.headers, body)
        self.server.posted.append(self.posted)
        with suppress(OSError):
            self.server.respond(self)

    def log_message(self, *_):
        pass


class Receiver(ThreadingHTTPServer):
    def __init__(self, respond=None, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.respond, self.posted, self.released = respond or answer(), [], threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.released.set()
        self.shutdown()
        self.server_close()
