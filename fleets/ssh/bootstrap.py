"""Runs on the host, as the SSH command: installs the agent if it is not there, then becomes it.

It must parse on a Python too old for the agent, in order to say so. Its lines start with a marker, since a
shell's profile may print before them.
"""

import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path

MIN_FREE_MIB = 64


def main(marker: str, instance_id: str, bundle_name: str, size: str) -> None:
    def say(text: str) -> None:
        os.write(1, f"\n{marker} {text}\n".encode(errors="replace"))

    if sys.version_info < (3, 8):  # noqa: UP036
        say(f"failed The host has Python {sys.version.split()[0]}, and needs 3.8 or later.")
        return
    folder = Path.home() / ".dstackd-agent" / instance_id
    bundle = folder / bundle_name
    try:
        if not bundle.exists():
            _make_room(folder)
            say("send")
            _install(bundle, int(size))
    except (OSError, EOFError) as error:
        for leftover in (folder, folder.parent):
            with suppress(OSError):
                leftover.rmdir()
        say(f"failed {folder}: {getattr(error, 'strerror', None) or error}.")
        return
    say("running")
    os.execv(sys.executable, [sys.executable, "-I", "-S", str(bundle), str(folder)])


def _make_room(folder: Path) -> None:
    if not folder.exists():  # An upgrade goes ahead on any disk that takes it: jobs depend on it.
        folder.parent.mkdir(mode=0o700, exist_ok=True)
        free_mib = shutil.disk_usage(str(folder.parent)).free // 2**20
        if free_mib < MIN_FREE_MIB:
            raise OSError(f"The disk is full, with {free_mib} MiB free of the {MIN_FREE_MIB} needed")
        folder.mkdir(mode=0o700, exist_ok=True)


def _install(bundle: Path, size: int) -> None:
    content = b""
    while len(content) < size:
        piece = os.read(0, size - len(content))  # Unbuffered: what follows is the agent's.
        if not piece:
            raise EOFError("The upload was cut off")
        content += piece
    draft = bundle.with_name(f"upload-{os.getpid()}")
    try:
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.rename(bundle)
    finally:
        with suppress(OSError):
            draft.unlink()
    for older in set(bundle.parent.glob("*.pyz")) - {bundle}:
        with suppress(OSError):
            older.unlink()


if __name__ == "__main__":
    main(*sys.argv[1:])
