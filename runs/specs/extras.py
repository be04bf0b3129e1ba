"""What a run asks of dstackd that dstack's files have no field for. It travels as tags."""

from collections.abc import Mapping
from dataclasses import dataclass

from dstackd.core.errors import Refused

AFTER = "dstackd-after"
PREEMPTIBLE = "dstackd-preemptible"

_TRUTHS = {"true": True, "yes": True, "1": True, "": True, "false": False, "no": False, "0": False}


@dataclass(frozen=True)
class Extras:
    after: tuple[str, ...] = ()  # The names of runs.
    is_preemptible: bool = False


def read_extras(tags: Mapping[str, str] | None) -> Extras:
    own = {name.lower(): value.strip().lower() for name, value in (tags or {}).items()}
    if (is_preemptible := _TRUTHS.get(own.get(PREEMPTIBLE, "false"))) is None:
        raise Refused(f"The tag `{PREEMPTIBLE}` is 'true' or 'false', not '{own[PREEMPTIBLE]}'.")
    return Extras(tuple(dict.fromkeys(own.get(AFTER, "").split())), is_preemptible)


def cloud_tags(tags: Mapping[str, str] | None) -> dict[str, str]:
    return {name: value for name, value in (tags or {}).items() if name.lower() not in (AFTER, PREEMPTIBLE)}
