"""Runs on the host, as the SSH command: installs the agent if it is not there, then becomes it.

It must parse on a Python too old for the agent, in order to say so. Its lines start with a marker, since a
shell's profile may print before them.

With the errand `serve`, it first takes over the folder of an earlier instance at this address, so that the
agent removes the jobs that were given up there. With `remove`, it only clears up after a failed set-up.
"""

import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path

MIN_FREE_MIB = 64


def main(marker: str, instance_id: str, bundle_name: str, size: str, errand: str, *earlier_ids: str) -> None:
    def say(text: str) -> None:
        os.write(1, f"\n{marker} {text}\n".encode(errors="replace"))

    if sys.version_info < (3, 8):  # noqa: UP036
        say(f"failed The host has Python {sys.version.split()[0]}, and needs 3.8 or later.")
        return
    folder = Path.home() / ".dstackd-agent" / instance_id
    if errand == "remove":
        _remove_if_unused(folder)
        return
    bundle = folder / bundle_name
    try:
        for earlier in map(folder.with_name, earlier_ids):
            if earlier.exists() and not folder.exists():
                earlier.rename(folder)
        if not bundle.exists():
            is_upgrade = folder.exists()
            if not is_upgrade:
                _make_room(folder)
            say("send")
            bundle = _install(bundle, _receive(int(size)), is_upgrade=is_upgrade)
    except (OSError, EOFError) as error:
        for leftover in (folder, folder.parent):
            with suppress(OSError):
                leftover.rmdir()
        say(f"failed {folder}: {getattr(error, 'strerror', None) or error}.")
        return
    say("running")
    os.execv(sys.executable, [sys.executable, "-I", "-S", str(bundle), str(folder)])


def _remove_if_unused(folder: Path) -> None:
    with suppress(OSError):
        if not any(folder.glob("workloads/*")):
            shutil.rmtree(str(folder), ignore_errors=True)
            folder.parent.rmdir()


def _make_room(folder: Path) -> None:
    folder.parent.mkdir(mode=0o700, exist_ok=True)
    free_mib = shutil.disk_usage(str(folder.parent)).free // 2**20
    if free_mib < MIN_FREE_MIB:
        raise OSError(f"The disk is full, with {free_mib} MiB free of the {MIN_FREE_MIB} needed")
    folder.mkdir(mode=0o700, exist_ok=True)


def _receive(size: int) -> bytes:
    content = b""
    while len(content) < size:
        piece = os.read(0, size - len(content))  # Unbuffered: what follows is the agent's.
        if not piece:
            raise EOFError("The upload was cut off")
        content += piece
    return content


def _install(bundle: Path, content: bytes, *, is_upgrade: bool) -> Path:
    """Return where to run it from. Jobs depend on an upgrade, so on a full disk it runs from memory."""
    draft = bundle.with_name(f"upload-{os.getpid()}")
    try:
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.rename(bundle)
    except OSError:
        if not is_upgrade:
            raise
        fd = os.memfd_create(bundle.name, 0)
        os.write(fd, content)
        return Path(f"/proc/{os.getpid()}/fd/{fd}")
    finally:
        with suppress(OSError):
            draft.unlink()
    for older in set(bundle.parent.glob("*.pyz")) - {bundle}:
        with suppress(OSError):
            older.unlink()
    return bundle


if __name__ == "__main__":
    main(*sys.argv[1:])
