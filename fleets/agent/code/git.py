"""Running the host's git with one user's credentials, and with nothing of the host account's own."""

from __future__ import annotations

import os
import re
import resource
import shutil
import signal
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Sequence
from urllib.parse import urlsplit

from ..control import Switchboard
from ..environment import DEFAULT_PATH
from ..polling import deadline_in, is_due
from ..probe import die_with_parent
from ..protocol import Clone
from ..runtime import StartFailed, wait_unless_told

_STALL_SECONDS = 600
_LONGEST_SECONDS = 3600  # For all commands together.
_KEPT_BYTES = 16 * 1024
_PROGRESS = re.compile(r"(remote: )?([A-Z][a-z ]+: +\d+[%,].*|Total \d+.*)|Cloning into .*|hint: .*")
# No host key is known beforehand. The client does not check one either.
_SSH = (
    "ssh -F /dev/null -o BatchMode=yes -o IdentitiesOnly=yes -o PreferredAuthentications=publickey "
    "-o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null -o LogLevel=ERROR "
    "-o ConnectTimeout=30 -o ServerAliveInterval=30 -i"
)


class GitFailed(Exception):
    """The message is git's complaint, without secrets or a full stop."""


class Git(ExitStack):
    """A context, at whose end the credentials are gone from the host."""

    def __init__(self, clone: Clone, scratch: Path, switchboard: Switchboard) -> None:
        super().__init__()
        self._scratch, self._switchboard, self._token = scratch, switchboard, clone["token"]
        self._give_up_at = deadline_in(_LONGEST_SECONDS)
        path = os.environ.get("PATH", DEFAULT_PATH)
        for program in ("git", "ssh") if clone["private_key"] else ("git",):
            if shutil.which(program, path=path) is None:
                raise StartFailed(f"Cannot clone the repo: the host has no `{program}`. Install it there.")
        # OpenSSH refuses a key with CRLF, or without its last line break.
        key = "".join(f"{line}\n" for line in (clone["private_key"] or "").strip().splitlines())
        self._environment = {
            "PATH": path,
            "HOME": str(scratch),  # So neither the account's .gitconfig nor its .netrc is read.
            "LC_ALL": "C",
            # For the reflog. Git would otherwise look the host's name up, which a bad resolver makes slow.
            "GIT_COMMITTER_NAME": "dstackd",
            "GIT_COMMITTER_EMAIL": "dstackd@localhost",
            "GIT_LFS_FORCE_PROGRESS": "1",  # Silence would be taken for a stall.
            "GIT_TERMINAL_PROMPT": "0",
            "GIT_ALLOW_PROTOCOL": "http:https:ssh",
            "GIT_SSH_VARIANT": "ssh",
            "GIT_SSH_COMMAND": f"{_SSH} {self._nameless_file(key)}",
        }
        self._settings = ["credential.helper=", "core.askPass=", "core.autocrlf=false", "gc.auto=0"]
        if self._token:
            # For the repo's own server only: neither a redirect nor a submodule takes it elsewhere.
            url = urlsplit(clone["url"])
            answer = self._nameless_file(f"username=anything\npassword={self._token}\n")
            self._settings.append(f"credential.{url.scheme}://{url.netloc}.helper=!cat {answer}; :")

    def run(self, cwd: Path, *arguments: str, memory_bytes: int | None = None) -> None:
        settings = [word for setting in self._settings for word in ("-c", setting)]
        process = self._spawn(["git", *settings, *arguments], cwd, memory_bytes)
        assert process.stdout
        try:
            output = self._read_all(process.stdout.fileno())
            with suppress(subprocess.TimeoutExpired):
                process.wait(5)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.stdout.close()
            process.wait()
        if process.returncode != 0:
            raise GitFailed(self._complaint(output) or f"git ended with status {process.returncode}")

    def succeeds(self, cwd: Path, *arguments: str) -> bool:
        try:
            self.run(cwd, *arguments)
        except GitFailed:
            return False
        return True

    def _nameless_file(self, text: str) -> str:
        """It ends with this process, however that ends."""
        path = self._scratch / "secret"
        fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        self.callback(os.close, fd)
        path.unlink()
        os.write(fd, text.encode())
        return f"/proc/{os.getpid()}/fd/{fd}"

    def _spawn(self, argv: Sequence[str], cwd: Path, memory_bytes: int | None) -> subprocess.Popen[bytes]:
        def restrain() -> None:
            die_with_parent()
            if memory_bytes is not None:
                with suppress(ValueError):  # The host's own limit is lower.
                    resource.setrlimit(resource.RLIMIT_DATA, (memory_bytes, memory_bytes))

        return subprocess.Popen(
            [argument.encode(errors="surrogateescape") for argument in argv],
            cwd=cwd,
            env=self._environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # With no terminal, nothing can prompt.
            preexec_fn=restrain,
        )

    def _read_all(self, fd: int) -> bytes:
        output, stalled_at = b"", deadline_in(_STALL_SECONDS)
        while not is_due(deadline := min(stalled_at, self._give_up_at)):
            if wait_unless_told(self._switchboard, fd, deadline):
                if not (data := os.read(fd, _KEPT_BYTES)):
                    return output
                output, stalled_at = (output + data)[-_KEPT_BYTES:], deadline_in(_STALL_SECONDS)
        raise StartFailed(
            f"Cannot clone the repo: git made no progress for {_STALL_SECONDS // 60} minutes, "
            f"or took more than {_LONGEST_SECONDS // 60}."
        )

    def _complaint(self, output: bytes) -> str:
        text = output.decode(errors="replace").replace(f"{self._scratch}/repo/", "")
        if self._token:  # Git passes on whatever a server says.
            text = text.replace(self._token, "***")
        lines = ["".join(filter(str.isprintable, line)).strip() for line in text.splitlines()]
        said = [re.sub(r"^(fatal|error): ", "", line) for line in lines if not _PROGRESS.fullmatch(line)]
        # What follows this is the same advice for every cause.
        complaint = "; ".join(dict.fromkeys(filter(None, (line.rstrip(".") for line in said))))
        complaint = complaint.partition("; Could not read from remote repository")[0]
        return complaint if len(complaint) <= 600 else complaint[-600:].split("; ", 1)[-1]
