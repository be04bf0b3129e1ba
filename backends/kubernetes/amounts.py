"""Amounts of a node's resources, counted as the scheduler counts them."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from fractions import Fraction

from backends.protocol import Json

Amounts = Counter[str]  # By resource, in thousandths.

_QUANTITY = re.compile(r"([+-]?[\d.]+(?:[eE][+-]?\d+)?)([A-Za-z]*)")
_FACTORS: dict[str, Fraction | int] = {
    **{prefix: Fraction(1000) ** power for power, prefix in enumerate(["n", "u", "m", "", *"kMGTPE"], -3)},
    **{f"{prefix}i": 1024**power for power, prefix in enumerate("KMGTPE", 1)},
}


def read_amounts(quantities: Mapping[str, str] | None) -> Amounts:
    return Counter({name: thousandths(text) for name, text in (quantities or {}).items()})


def thousandths(quantity: str) -> int:
    found = _QUANTITY.fullmatch(quantity)
    assert found, "The API server lets no other quantity in."
    return math.ceil(Fraction(found[1]) * _FACTORS[found[2]] * 1000)


def mib(amount: int) -> int:
    return amount // 1000 // 2**20


def requests_of(pod: Json) -> Amounts:
    """A sidecar runs to the end, and any other init container beside the sidecars before it only."""
    spec = pod["spec"]
    running, peak = Amounts(), Amounts()
    for container in spec.get("initContainers", ()):
        if container.get("restartPolicy") == "Always":
            running += _own_requests(container)
        else:
            peak |= running + _own_requests(container)
    for container in spec["containers"]:
        running += _own_requests(container)
    return (running | peak | _own_requests(spec)) + read_amounts(spec.get("overhead")) + Amounts(pods=1000)


def _own_requests(part: Json) -> Amounts:
    return read_amounts(part.get("resources", {}).get("requests"))
