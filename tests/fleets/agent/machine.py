"""A host whose hardware is the test's to say, whatever the machine that runs the tests has."""

from collections.abc import Callable
from typing import Any

from tests.support.gpus import StandinGpus

from .driver import Host, Link, Message

BRISK_SECONDS = 0.02


class Machine:
    """Its agent sees the test's own /sys/bus, /sys/class and PATH."""

    def __init__(self, host: Host) -> None:
        self.host = host
        self._root = host.state_dir.parent / "machine"
        self._mounts: list[str] = []
        self._mount("sys/bus")
        self._mount("sys/class")

    def install(self, vendor: str = "nvidia", *, folder: str = "bin", **fields: Any) -> StandinGpus:
        if folder.startswith("opt/"):
            self._mount("opt")
        return StandinGpus(self._root / folder, vendor, **fields)

    def write(self, path: str, text: str) -> None:
        (self._root / path).parent.mkdir(parents=True, exist_ok=True)
        (self._root / path).write_text(text)

    def show_only_devices(self, *names: str) -> None:
        """Give it a /dev with these and `null`, which they all are."""
        for name in ("null", *names):
            self.write(f"dev/{name}", "")
            self._mounts.append(f"mount --bind /dev/null {self._root}/dev/{name}")
        self._mounts.append(f"mount --rbind {self._root}/dev /dev")

    def limit_disk(self, *, mib: int) -> None:
        self.host.state_dir.mkdir()
        self._mounts.append(f"mount -t tmpfs -o size={mib}m tmpfs {self.host.state_dir}")

    def connect(self) -> Link:
        script = "; ".join([*self._mounts, f'PATH={self._root}/bin exec "$@"'])
        return self.host.connect(wrapper=["unshare", "-rm", "sh", "-ec", script, "-"])

    def watch(self) -> Link:
        """Connect, and have the host checked briskly."""
        link = self.connect()
        link.sync(sample_seconds=BRISK_SECONDS)
        return link

    def _mount(self, folder: str) -> None:
        (self._root / folder).mkdir(parents=True)
        self._mounts.append(f"mount --bind {self._root / folder} /{folder}")


def next_message(link: Link, kind: str, fits: Callable[[Message], object] = bool) -> Message:
    """The first that fits among those not yet read."""
    seen = len(link.received(kind))
    link.read_until(lambda: any(map(fits, link.received(kind)[seen:])))
    return next(filter(fits, link.received(kind)[seen:]))
