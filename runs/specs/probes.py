"""Health checks of a service's replicas."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from dstackd.core.specs.base import Spec
from dstackd.core.specs.durations import Duration
from dstackd.core.specs.scalars import PositiveCount
from dstackd.core.specs.unions import problem_at

MAX_PROBE_HEADERS = 16
MAX_PROBE_TEXT = 2048

_Text = Annotated[str, Field(min_length=1, max_length=MAX_PROBE_TEXT)]
_Period = Annotated[Duration, Field(ge=1)]


def _check_url(url: str) -> str:
    if not url.startswith("/") or not url.isprintable():
        raise ValueError("Write a path that starts with `/` and has only printable characters")
    return url


class ProbeHeader(Spec):
    name: Annotated[str, Field(min_length=1, max_length=256)]
    value: _Text = Field(repr=False)


class Probe(Spec):
    """None means the default, which is filled in for each job, so that the spec stays as it was sent."""

    type: Literal["http"]
    url: Annotated[_Text, AfterValidator(_check_url)] | None = None
    method: Literal["get", "post", "put", "delete", "patch", "head"] | None = None
    headers: Annotated[list[ProbeHeader], Field(max_length=MAX_PROBE_HEADERS)] = []
    body: _Text | None = None
    timeout: _Period | None = None
    interval: _Period | None = None
    ready_after: PositiveCount | None = None
    until_ready: bool | None = None

    @model_validator(mode="after")
    def _check_body(self) -> Self:
        if self.body is not None and self.method in ("get", "head"):
            raise problem_at("body", f"A `{self.method}` request has no body. Remove it, or change `method`")
        return self


def _check_distinct(probes: list[Probe]) -> list[Probe]:
    if len({probe.model_dump_json() for probe in probes}) < len(probes):
        raise ValueError("Two probes are the same. Remove one")
    return probes


Probes = Annotated[list[Probe], AfterValidator(_check_distinct)]
