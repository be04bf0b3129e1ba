"""What kube-proxy does for a NodePort."""

import socket
import threading
from contextlib import suppress


class NodePort:
    def __init__(self, address, port, find_pod):
        """`find_pod` gives the address and port of a pod that is ready, or None."""
        self._listener, self._find_pod = socket.create_server((address, port)), find_pod
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._pass_on, args=self._listener.accept()[:1], daemon=True).start()

    def _pass_on(self, outer):
        with outer, suppress(OSError):
            if endpoint := self._find_pod():
                with socket.create_connection(endpoint) as inner:
                    threading.Thread(target=_pump, args=(outer, inner), daemon=True).start()
                    _pump(inner, outer)


def _pump(source, sink):
    with suppress(OSError):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(65536):
            sink.sendall(data)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)
