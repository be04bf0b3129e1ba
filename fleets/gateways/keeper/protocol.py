"""The server sends a `Plan`, and the keeper answers with a `Report`. Each is one line of JSON."""

from typing import TypedDict

MODEL_HOST = "gateway"  # Under a gateway's domain, it has the model endpoint.
MAX_LINE_BYTES = 64 * 1024 * 1024
# Requests from a time when the server was away would look like a burst to its autoscaler.
COUNTED_SECONDS = 15


class Hop(TypedDict):
    hostname: str
    port: int
    user: str
    host_key: str


class Replica(TypedDict):
    """It never changes under its id."""

    id: str
    hops: list[Hop]  # A jump host, if there is one, then the host.
    port: int  # Of the host's `localhost`.
    key: str  # Private. The hops let it forward to there, and do nothing else.


class Limit(TypedDict):
    prefix: str
    header: str | None  # Counted by its value. None: by the client's address.
    rps: float
    burst: int


class Model(TypedDict):
    name: str
    prefix: str
    created: int


class Site(TypedDict):
    id: str
    name: str
    domain: str
    https: bool
    auth: bool
    limits: list[Limit]
    model: Model | None
    replicas: list[Replica]
    can_wake: bool
    why_unready: str


class Acme(TypedDict):
    directory: str
    email: str | None


class Plan(TypedDict):
    generation: int  # One that is older than the last is not followed.
    project: str
    acme: Acme | None
    is_balanced: bool  # A load balancer ends TLS.
    wake_seconds: float
    token_digests: list[str]  # Of those that `auth` admits.
    token_expiries: dict[str, float]  # Unix times by digest, which hold while the server is away too.
    token_hints: list[str]  # How the digests of all the server's tokens begin. No service gets those.
    sites: list[Site]


class ReplicaReport(TypedDict):
    is_serving: bool
    problem: str  # Why it cannot be reached. That it does not listen yet is none.


class SiteReport(TypedDict):
    is_ready: bool
    problem: str
    requests: int  # Admitted since the last report.
    is_awaited: bool  # Requests wait for a replica.


class Report(TypedDict):
    generation: int
    is_ready: bool
    problems: list[str]  # Those that are no site's.
    sites: dict[str, SiteReport]
    replicas: dict[str, ReplicaReport]  # Also those that have left the plan, while they have requests.
