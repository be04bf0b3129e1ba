"""Which replicas to stop, and how many to start: scaling, rolling deployment and drains in one rule."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum, auto


class Phase(IntEnum):
    """A scale-down drops the earliest first."""

    LEAVING = auto()  # It no longer counts, but it is still alive.
    ENDED = auto()  # It is done, or waits for a retry.
    SUBMITTED = auto()
    PROVISIONING = auto()
    RUNNING = auto()
    REGISTERED = auto()


@dataclass(frozen=True)
class Replica:
    num: int
    group: str
    phase: Phase
    is_current: bool = True
    is_moving: bool = False  # Its host is being drained.

    @property
    def is_to_be_replaced(self) -> bool:
        return self.is_moving or not self.is_current

    @property
    def awaits_replacement(self) -> bool:
        """One that only moves may go on starting: there may be no room elsewhere."""
        return self.phase is Phase.REGISTERED or self.is_current


@dataclass
class Steps:
    stop: list[int] = field(default_factory=list)
    start: dict[str, int] = field(default_factory=dict)  # By group.


def decide_replicas(wanted: Mapping[str, int], replicas: Sequence[Replica]) -> Steps:
    steps = Steps()
    for group, count in wanted.items():
        _step_group(steps, group, count, [replica for replica in replicas if replica.group == group])
    # A removed group may have been renamed, so it serves until the others can.
    is_covered = _are_registered(wanted, replicas)
    for replica in replicas:
        if replica.group not in wanted and replica.phase is not Phase.LEAVING:
            steps.stop += [replica.num] if is_covered or replica.phase is not Phase.REGISTERED else []
    return steps


def is_rolled_out(wanted: Mapping[str, int], replicas: Sequence[Replica]) -> bool:
    is_all_current = all(replica.is_current or replica.phase is Phase.LEAVING for replica in replicas)
    return is_all_current and all(
        any(replica.group == group and replica.phase is Phase.REGISTERED for replica in replicas)
        for group, count in wanted.items()
        if count
    )


def _step_group(steps: Steps, group: str, wanted: int, replicas: Sequence[Replica]) -> None:
    counting = sorted(
        (replica for replica in replicas if replica.phase is not Phase.LEAVING),
        key=lambda replica: (replica.phase, -replica.num),
    )
    new = [replica for replica in counting if not replica.is_to_be_replaced]
    old = [replica for replica in counting if replica.is_to_be_replaced]
    surplus = max(len(new) - wanted, 0)
    kept_old = [replica for replica in old if replica.awaits_replacement]
    registered = len(kept_old) + sum(replica.phase is Phase.REGISTERED for replica in new[surplus:])
    stopped = [
        *(replica for replica in old if not replica.awaits_replacement),
        *kept_old[: max(registered - wanted, 0)],
        *new[:surplus],
    ]
    steps.stop += [replica.num for replica in stopped]
    missing = wanted - len(new)
    if any(replica.is_to_be_replaced for replica in replicas):
        alive = sum(replica.phase is not Phase.ENDED or replica.is_current for replica in replicas)
        missing = min(missing, wanted + 1 - alive)
    if missing > 0:
        steps.start[group] = missing


def _are_registered(wanted: Mapping[str, int], replicas: Sequence[Replica]) -> bool:
    registered = [replica.group for replica in replicas if replica.phase is Phase.REGISTERED]
    return all(registered.count(group) >= count for group, count in wanted.items())
