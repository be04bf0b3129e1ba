"""When the server cordons a host by itself."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from uuid import UUID

from fleets.statuses import Ending

FAILURE_WINDOW = timedelta(hours=1)
MIN_FAILURES = 3
MIN_USERS = 2
MAX_CORDONED_SHARE = 0.25

# An ending does not tell whose fault it was, so these are the agent's and the engine's words. Whatever they
# do not match counts as the job's own fault: a wrong cordon costs more than a missed one.
_HOSTS_FAULTS = re.compile(
    r"""
    ^Cannot\ (prepare\ the\ job\ on\ its\ host|keep\ track\ of|run\ on\ the\ CPUs|give\ the\ job\ the\ device)
    | ^Cannot\ start\ the\ container:.*
        (the\ Docker\ engine|could\ not\ select\ device\ driver|nvidia-container-cli:\ (?!requirement))
    | the\ host\ has\ no\b
    | no\ space\ left\ on\ device | input/output\ error
    """,
    re.IGNORECASE | re.VERBOSE,
)
_QUOTED = re.compile(r"""(?<!\w)(["']).*?\1""")  # Names that the job chose.


@dataclass(frozen=True)
class StartFailure:
    user_id: UUID
    message: str


def is_hosts_fault(ending: str, message: str) -> bool:
    is_at_start = ending in (Ending.FAILED_TO_START, Ending.NO_CONTAINER)
    return is_at_start and bool(_HOSTS_FAULTS.search(_QUOTED.sub("", message)))


def why_suspect(failures: Sequence[StartFailure]) -> str | None:
    """`failures` are the host's own, since a job last started there."""
    users = len({failure.user_id for failure in failures})
    if len(failures) < MIN_FAILURES or users < MIN_USERS:
        return None
    return f"{len(failures)} jobs of {users} users failed to start"


def why_spared(*, hosts: int, cordoned: int, usable_others: int) -> str | None:
    """A cause that many hosts share is not mended by cordoning them, and must not take the fleet."""
    if not usable_others:
        return "its fleet has no other usable host"
    if cordoned >= math.ceil(hosts * MAX_CORDONED_SHARE):
        return f"its fleet has {cordoned} of {hosts} hosts cordoned already"
    return None
