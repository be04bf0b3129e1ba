"""What a replica's probes ask, and what their results mean."""

import json
import re
from collections.abc import Sequence
from typing import Literal, TypedDict

from dstackd.core.specs.base import Spec
from runs.specs.chat_models import OpenAiModel
from runs.specs.probes import ProbeHeader
from runs.specs.service import ServiceConfiguration

FAILURES_TO_REPLACE = 3

_HEADER_NAME = re.compile(r"[-!#$%&'*+.^_`|~0-9A-Za-z]+")
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")


class ProbeSpec(Spec):
    """A probe with its defaults filled in."""

    type: Literal["http"] = "http"
    url: str = "/"
    method: str = "get"
    headers: list[ProbeHeader] = []
    body: str | None = None
    timeout: int = 10
    interval: int = 15
    ready_after: int = 1
    until_ready: bool = False


class ProbeResult(TypedDict):
    """A job has one for each probe, from the first try on. With none, one says whether its port is open."""

    successes: int  # In a row.
    failures: int  # In a row.
    problem: str  # Of the latest failure. Completes "the probe ...".


def resolve_probes(service: ServiceConfiguration) -> list[ProbeSpec]:
    if service.probes or not isinstance(service.model, OpenAiModel):
        return [ProbeSpec(**probe.model_dump(exclude_none=True)) for probe in service.probes or ()]
    if service.probes is not None:
        return []
    question = {"model": service.model.name, "messages": [{"role": "user", "content": "hi"}], "max_tokens": 1}
    # Only until it is ready: under load a model answers late, and replacing it would add to the load.
    return [
        ProbeSpec(
            url=f"{service.model.prefix.rstrip('/')}/chat/completions",
            method="post",
            headers=[ProbeHeader(name="Content-Type", value="application/json")],
            body=json.dumps(question),
            timeout=30,
            until_ready=True,
        )
    ]


def is_valid_header(name: str, value: str) -> bool:
    return bool(_HEADER_NAME.fullmatch(name)) and not _CONTROL_CHARACTER.search(value)


def is_ready(probes: Sequence[ProbeSpec], results: Sequence[ProbeResult]) -> bool:
    needed = [probe.ready_after for probe in probes] or [1]
    return len(results) == len(needed) and all(
        result["successes"] >= least for result, least in zip(results, needed, strict=True)
    )


def why_failing(results: Sequence[ProbeResult], *, times: int = FAILURES_TO_REPLACE) -> str | None:
    failing = (result for result in results if result["failures"] >= times)
    return next((f"Its probe {result['problem']}" for result in failing), None)
