"""A replica for tests. A file that is named for its job, or else for its version, says how it behaves."""

import json
import os
import socket
import sys
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

FOLDER, VERSION, PORT = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])
JOB = os.environ["DSTACK_JOB_ID"]


def behaviour():
    return next((path.read_text() for path in (FOLDER / JOB, FOLDER / VERSION) if path.exists()), "200")


def note(**facts):
    with (FOLDER / "requests").open("a") as log:
        log.write(json.dumps({"job": JOB, "version": VERSION, "at": time.monotonic(), **facts}) + "\n")


def wait_while(ordered):
    while behaviour() == ordered:
        time.sleep(0.02)


class Handler(BaseHTTPRequestHandler):
    def answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        ordered = behaviour()
        note(method=self.command, path=self.path, headers=dict(self.headers), body=body, ordered=ordered)
        if ordered == "hang":
            wait_while("hang")
        if self.path == "/hang":
            self.rfile.read()
            return
        self.send_response(302 if self.path == "/moved" else int(ordered) if ordered.isdigit() else 200)
        self.send_header("Location", "/elsewhere")
        self.end_headers()
        self.wfile.write(VERSION.encode())

    do_GET = do_POST = answer  # noqa: N815

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    def service_actions(self):
        if behaviour() == "clogged":  # It accepts nothing more, and its backlog is full.
            self.socket.listen(0)
            with suppress(TimeoutError), socket.create_connection(self.server_address, timeout=1):
                wait_while("clogged")


note(path="start")
wait_while("closed")
Server(("127.0.0.1", PORT), Handler).serve_forever(0.05)
