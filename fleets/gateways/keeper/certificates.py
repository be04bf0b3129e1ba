"""Certificates, which certbot gets and renews while nginx answers the challenges."""

import asyncio
import re
import shutil
import time
from collections import Counter
from collections.abc import Callable, Collection

from .folder import Folder
from .programs import MAX_CAUSE_LENGTH, ProgramFailed, run
from .protocol import Acme

RENEWAL_CHECK_SECONDS = 12 * 3600
# Let's Encrypt allows a name five failed validations in an hour.
PAUSES_SECONDS = (30, 300, 900, 1800)


class Certificates:
    def __init__(self, folder: Folder, on_change: Callable[[], None]) -> None:
        self.problems: dict[str, str] = {}
        self._folder, self._on_change = folder, on_change
        self._due: dict[str, float] = {}
        self._failures: Counter[str] = Counter()
        self._work: asyncio.Task[None] | None = None

    def tend(self, hosts: Collection[str], acme: Acme) -> None:
        """Start on the next that is due, new ones first. certbot takes one at a time."""
        self._due = {host: self._due.get(host, 0) for host in hosts}
        self.problems = {host: why for host, why in self.problems.items() if host in hosts}
        lost = {
            host for host in hosts if not (self._failures[host] or self._folder.certificate(host).exists())
        }
        due = [host for host, at in self._due.items() if host in lost or at <= time.monotonic()]
        if due and (self._work is None or self._work.done()):
            host = min(due, key=lambda host: self._folder.certificate(host).exists())
            self._work = asyncio.create_task(self._obtain(host, acme))

    async def _obtain(self, host: str, acme: Acme) -> None:
        folder = self._folder
        if not folder.certificate(host).exists():
            # Beside the remains of one, certbot would use another name.
            (folder.acme / "renewal" / f"{host}.conf").unlink(missing_ok=True)
            for kind in ("live", "archive"):
                shutil.rmtree(folder.acme / kind / host, ignore_errors=True)
        try:
            await run(
                *("certbot", "certonly", "--non-interactive", "--agree-tos", "--keep-until-expiring"),
                f"--email={acme['email']}" if acme["email"] else "--register-unsafely-without-email",
                *(f"--server={acme['directory']}", f"--domain={host}", f"--cert-name={host}"),
                *("--webroot", f"--webroot-path={folder.challenges}", "--max-log-backups=20"),
                *(f"--{kind}-dir={folder.acme}" for kind in ("config", "work", "logs")),
                seconds=180,
            )
        except ProgramFailed as error:
            self.problems[host] = f"Getting a certificate for {host} failed. {_cause(error.output)}"
            pause = PAUSES_SECONDS[min(self._failures[host], len(PAUSES_SECONDS) - 1)]
            self._failures[host] += 1
        else:
            self.problems.pop(host, None)
            del self._failures[host]
            pause = RENEWAL_CHECK_SECONDS
        self._due[host] = time.monotonic() + pause
        self._on_change()


def _cause(output: str) -> str:
    if detail := re.search(r"^\s*Detail: (.*)", output, re.MULTILINE):
        return (
            f"The authority says: {detail[1][:MAX_CAUSE_LENGTH]}. "
            "The name must resolve to the gateway, whose port 80 must be open to all."
        )
    lines = (
        line for line in output.splitlines() if not line.startswith(("Saving debug log", "Ask for help"))
    )
    # Without the addresses of Python's objects, the same failure reads the same.
    return re.sub(r"<[^>]* at 0x\w+>", "", " ".join(lines))[-MAX_CAUSE_LENGTH:]
