from dataclasses import dataclass, field

Headers = list[tuple[bytes, bytes]]


@dataclass
class Failure(Exception):
    """The proxy answers in the service's place."""

    status: int
    message: str
    headers: Headers = field(default_factory=list)
