"""The keeper's files. All of them can be had again, from the server or the ACME authority."""

import os
from pathlib import Path


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.program = path / "keeper"
        self.plan = path / "plan.json"
        self.log = path / "keeper.log"
        self.control = path / "control"
        self.traffic = path / "traffic"
        self.nginx = path / "nginx"
        self.tunnels = path / "tunnels"
        self.acme = path / "acme"
        self.challenges = path / "challenges"
        self.inner = (self.nginx, self.tunnels, self.acme, self.challenges)

    def create(self) -> None:
        for path in (self.path, *self.inner):
            path.mkdir(mode=0o700, parents=True, exist_ok=True)

    def certificate(self, host: str) -> Path:
        return self.acme / "live" / host / "fullchain.pem"


def write_whole(path: Path, text: str) -> None:
    """After a power cut it has the old text or the new."""
    draft = path.with_name(f"{path.name}.{os.getpid()}")
    with draft.open("w", encoding="utf-8") as file:
        os.fchmod(file.fileno(), 0o600)
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    draft.rename(path)
