"""A replica for the proxy's tests: `python3 web_replica.py PORT`. Standard library only.

Whatever path has no handler is answered with a description of the request.
"""

import base64
import hashlib
import json
import os
import select
import socket
import struct
import sys
import threading
from collections import Counter
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl

PIECE = bytes(range(256)) * 256
WORDS = ["Hello", " there", " ST", "OP", " again"]
TGI_PARAMETERS = {"best_of", "decoder_input_details", "details", "do_sample", "frequency_penalty"}
TGI_PARAMETERS |= {"max_new_tokens", "seed", "stop", "temperature", "top_p"}

seen = Counter()  # By the query's `tag`, and what became of requests.


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        path, _, query = self.requestline.split()[1].partition("?")
        self.query = dict(parse_qsl(query))
        seen[self.query.get("tag", "")] += 1
        with suppress(ConnectionError):
            getattr(self, f"on_{path.strip('/').replace('/', '_')}", self.describe)()

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = do_OPTIONS = serve  # noqa: N815

    def log_message(self, *_):
        pass

    def pieces(self):
        is_chunked = "Transfer-Encoding" in self.headers
        left = int(self.rfile.readline(), 16) if is_chunked else int(self.headers.get("Content-Length", 0))
        while left:
            if not (piece := self.rfile.read1(min(left, 2**20))):
                seen["cut uploads"] += 1
                raise ConnectionError
            yield piece
            left -= len(piece)
            if is_chunked and not left:
                self.rfile.readline()
                left = int(self.rfile.readline(), 16)
        if is_chunked:
            self.rfile.readline()

    def begin(self, status=200, **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()

    def reply(self, content, status=200):
        body = json.dumps(content).encode()
        self.begin(status, Content_Type="application/json", Content_Length=len(body))
        if self.command != "HEAD":
            self.wfile.write(body)

    def chunk(self, data):
        self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))

    def begin_events(self):
        self.begin(Content_Type="text/event-stream", Transfer_Encoding="chunked")

    def send_events(self, events):
        self.begin_events()
        for event in events:
            self.chunk(f"data: {event if isinstance(event, str) else json.dumps(event)}\n\n".encode())
        self.chunk(b"")

    def describe(self):
        digest, size = hashlib.sha256(), 0
        for piece in self.pieces():
            digest.update(piece)
            size += len(piece)
        headers = {name.lower(): ", ".join(self.headers.get_all(name)) for name in self.headers}
        request = {"method": self.command, "target": self.requestline.split()[1], "headers": headers}
        place = {
            "replica": os.getpid(),
            "job": os.environ["DSTACK_JOB_ID"],
            "connection": self.client_address[1],
        }
        self.reply(request | place | {"size": size, "sha256": digest.hexdigest()})

    def on_seen(self):
        self.reply(seen)

    def on_raw(self):
        """Answers with the query's `text`, and closes."""
        b"".join(self.pieces())
        self.wfile.write(self.query.get("text", "").encode())
        self.close_connection = True

    def on_early(self):
        self.reply("too much", 413)
        b"".join(self.pieces())

    def on_download(self):
        count = int(self.query["mib"]) * 2**20 // len(PIECE)
        self.begin(Content_Length=count * len(PIECE))
        try:
            for _ in range(count):
                self.wfile.write(PIECE)
        except OSError:
            seen["cut downloads"] += 1
            self.close_connection = True

    def on_mirror(self):
        self.begin(Transfer_Encoding="chunked")
        for piece in self.pieces():
            self.chunk(piece)
        self.chunk(b"")

    def on_events(self):
        """One event now, and one when the query's `gate`, a file, exists."""
        self.begin_events()
        self.chunk(b"data: %d\n\n" % os.getpid())
        if self.await_gate():
            self.chunk(b"data: last\n\n")
            self.chunk(b"")

    def on_late(self):
        if self.await_gate():
            self.describe()

    def await_gate(self):
        poll, gate = select.poll(), self.query.get("gate")
        poll.register(self.connection, select.POLLRDHUP)
        while not (gate and os.access(gate, os.F_OK)):
            if poll.poll(50 if gate else None):
                seen["abandoned"] += 1
                return False
        return True

    def on_deafen(self):
        """Stops listening, and lives on."""
        self.server.shutdown()
        self.server.socket.close()
        self.reply(os.getpid())
        for connection in list(self.server.connections):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def on_socket(self):
        """A WebSocket that echoes."""
        key = self.headers["Sec-WebSocket-Key"] + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
        accept = base64.b64encode(hashlib.sha1(key.encode()).digest()).decode()
        offered = self.headers.get("Sec-WebSocket-Protocol")
        chosen = {"Sec_WebSocket_Protocol": offered.split(",")[-1].strip()} if offered else {}
        self.begin(101, Upgrade="websocket", Connection="Upgrade", Sec_WebSocket_Accept=accept, **chosen)
        self.send_frame(0x81, json.dumps(self.headers.get("Authorization")).encode())
        self.close_connection = True
        while head := self.rfile.read(2):
            size = head[1] & 127
            size = size if size < 126 else int.from_bytes(self.rfile.read(2 if size == 126 else 8), "big")
            mask = int.from_bytes((self.rfile.read(4) * (size // 4 + 1))[:size], "big")
            data = (int.from_bytes(self.rfile.read(size), "big") ^ mask).to_bytes(size, "big")
            self.send_frame(head[0], data)
            if head[0] == 0x88:
                return
        seen["cut sockets"] += 1

    def send_frame(self, first, data):
        size = len(data)
        form, mark = ("!BBH", 126) if size < 2**16 else ("!BBQ", 127)
        self.wfile.write(
            (bytes([first, size]) if size < 126 else struct.pack(form, first, mark, size)) + data
        )

    def on_api_chat_completions(self):
        """OpenAI's. It answers with what it was asked."""
        chat = json.loads(b"".join(self.pieces()))
        envelope = {"id": "1", "created": 1, "model": chat["model"]}
        if chat.get("stream"):
            deltas = [{"choices": [{"index": 0, "delta": {"content": word}}]} for word in WORDS]
            chunks = [envelope | {"object": "chat.completion.chunk"} | delta for delta in deltas]
            return self.send_events([*chunks, "[DONE]"])
        content = json.dumps({"chat": chat, "authorization": self.headers.get("Authorization")})
        choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": content}}
        return self.reply(envelope | {"object": "chat.completion", "choices": [choice]})

    def on_generate(self):
        """TGI's. It answers with what it was asked."""
        order = json.loads(b"".join(self.pieces()))
        if error := tgi_refusal(order["parameters"]):
            return self.reply(error, 422)
        others = [{"generated_text": "other", "finish_reason": "length", "generated_tokens": 2}]
        details = {"finish_reason": "stop_sequence", "generated_tokens": 5, "seed": None, "tokens": []}
        details["prefill"] = [{"id": 1}] * 3 * order["parameters"].get("decoder_input_details", False)
        details |= {"best_of_sequences": others} if order["parameters"].get("best_of", 1) > 1 else {}
        text = base64.b16encode(json.dumps(order).encode()).decode() + order["parameters"]["stop"][0]
        return self.reply({"generated_text": text, "details": details})

    def on_generate_stream(self):
        order = json.loads(b"".join(self.pieces()))
        if error := tgi_refusal(order["parameters"], is_stream=True):
            return self.send_events([error])
        words = WORDS[: order["parameters"].get("max_new_tokens")]
        is_stopped = " STOP" in order["parameters"]["stop"]
        words = words[:4] if is_stopped else words if words != WORDS else [*words, "</s>"]
        events = [{"token": {"text": word, "special": word == "</s>"}, "details": None} for word in words]
        reason = "stop_sequence" if is_stopped else "eos_token" if "</s>" in words else "length"
        events[-1]["details"] = {"finish_reason": reason, "generated_tokens": len(words), "input_length": 3}
        if "overload" in order["inputs"]:
            events[-1] = {"error": "Model is overloaded", "error_type": "overloaded"}
        return self.send_events(events)


def tgi_refusal(parameters, *, is_stream=False):
    rules = {
        "unknown parameter": parameters.keys() <= TGI_PARAMETERS,
        "`temperature` must be strictly positive": parameters.get("temperature", 1) > 0,
        "`top_p` must be > 0.0 and < 1.0": 0 < parameters.get("top_p", 0.5) < 1,
        "`max_new_tokens` must be strictly positive": parameters.get("max_new_tokens", 1) > 0,
        "`best_of` != 1 is not supported when streaming tokens": not (is_stream and "best_of" in parameters),
        "`decoder_input_details` == true is not supported when streaming tokens": not (
            is_stream and parameters.get("decoder_input_details")
        ),
    }
    broken = [rule for rule, holds in rules.items() if not holds]
    return broken and {"error": f"Input validation error: {broken[0]}", "error_type": "validation"}


class Server(ThreadingHTTPServer):
    request_queue_size = 1024
    connections = set()

    def process_request_thread(self, request, client_address):
        self.connections.add(request)
        with suppress(ConnectionError):
            super().process_request_thread(request, client_address)
        self.connections.discard(request)


if __name__ == "__main__":
    Server(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever(0.1)
    threading.Event().wait()
