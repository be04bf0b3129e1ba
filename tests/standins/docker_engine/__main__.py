import os
import signal
import sys
import threading
from pathlib import Path

from .api import Api
from .server import Server

SIGNALS = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1}


def main(folder: Path, oldest_version: str) -> None:
    socket_path = folder / "docker.sock"
    wakeups, wakeup_fd = os.pipe()
    os.set_blocking(wakeup_fd, False)
    signal.set_wakeup_fd(wakeup_fd)
    for number in SIGNALS:
        signal.signal(number, lambda *_: None)
    os.umask(0o022)
    api = Api(folder, oldest_version)
    socket_path.unlink(missing_ok=True)
    server = Server(str(socket_path), api)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    while (number := os.read(wakeups, 1)[0]) in (signal.SIGHUP, signal.SIGUSR1):
        api.has_live_restore = number == signal.SIGHUP
        with server.door:
            server.hang_up_on_all()
            if not api.has_live_restore:
                api.kill_all()
    socket_path.unlink()
    server.hang_up_on_all()
    api.kill_all()


main(Path(sys.argv[1]), sys.argv[2])
