"""Plays the server's part at a job's door."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor

from fleets.agent.protocol import FrameDecoder, encode_frame

from .driver import PATIENCE_SECONDS


class Refused(Exception):
    pass


class Visitor:
    """Returns once the visit has opened."""

    def __init__(self, door, request):
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.settimeout(PATIENCE_SECONDS)
        self.socket.connect(door)
        self.send(request)
        decoder, frames = FrameDecoder(), []
        while not frames:  # Byte by byte, since what follows may be no frame.
            byte = self.socket.recv(1)
            assert byte, "the door closed without an answer"
            frames = decoder.feed(byte)
        if frames[0][0]["type"] != "opened":
            self.close()
            raise Refused(frames[0][0]["message"])

    def send(self, message, payload=b""):
        self.socket.sendall(encode_frame(message, payload))

    def close(self):
        self.socket.close()

    def _receive(self):
        try:
            return self.socket.recv(1024 * 1024)
        except ConnectionResetError:
            return b""


class Session(Visitor):
    def __init__(self, door, argv, terminal=None):
        super().__init__(door, {"type": "enter", "argv": argv, "terminal": terminal})
        self.stdout, self.stderr, self.status = bytearray(), bytearray(), None
        self._decoder = FrameDecoder()
        self._deadline = time.monotonic() + PATIENCE_SECONDS  # Pulses keep the socket from timing out.

    def type(self, data):
        self.send({"type": "stdin"}, data)

    def expect(self, text):
        """Return what was printed before it, and forget both."""
        while text not in self.stdout:
            assert self._take(), f"it closed after {self.stdout[-500:]} and {self.stderr[-500:]}"
        before, _, self.stdout = self.stdout.partition(text)
        return bytes(before)

    def finish(self):
        """Read until the door closes."""
        while self._take():
            pass
        return self.status, bytes(self.stdout), bytes(self.stderr)

    def feed(self, data):
        """Give it this input, with its end, and finish."""
        pieces = [data[start : start + 100_000] for start in range(0, len(data), 100_000)]
        with ThreadPoolExecutor(1) as pool:
            pool.submit(lambda: [self.type(piece) for piece in (*pieces, b"")])
            return self.finish()

    def _take(self):
        assert time.monotonic() < self._deadline, (self.stdout[-500:], self.stderr[-500:])
        data = self._receive()
        for message, payload in self._decoder.feed(data):
            if message["type"] == "stdout":
                self.stdout += payload
            elif message["type"] == "stderr":
                self.stderr += payload
            elif message["type"] == "exited":
                self.status = message["status"]
        return bool(data)


class Forward(Visitor):
    def __init__(self, door, port):
        super().__init__(door, {"type": "connect", "port": port})

    def read_all(self):
        return b"".join(iter(self._receive, b""))

    def exchange(self, data, *, half_close=True):
        def send():
            self.socket.sendall(data)
            if half_close:
                self.socket.shutdown(socket.SHUT_WR)

        with ThreadPoolExecutor(1) as pool:
            pool.submit(send)
            return self.read_all()
