"""How a call to a provider fails. Each message names the cause, and holds no secret."""

from datetime import timedelta

LONGEST_MESSAGE = 600


class BackendError(Exception):
    """Unless it is `Unsure`, the provider has refused the call or never got it."""


class NoCapacity(BackendError):
    """The provider has no such machine in that place for now."""


class OverQuota(BackendError):
    """The account may not have more of it."""


class NoBalance(OverQuota):
    """The account has no money left, so none of its offers can be had."""


class NotAllowed(BackendError):
    """The credentials are wrong, or lack a permission."""


class Throttled(BackendError):
    def __init__(self, message: str, *, retry_after: timedelta = timedelta(seconds=2)) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class OutOfTurn(Throttled):
    """This server held the call back by itself, which says nothing of the provider."""


class Busy(Throttled):
    """Another operation holds the resource."""


class Fatal(BackendError):
    """Repeating the call will not help soon: the request is wrong, or the provider cannot be reached."""


class Missing(Fatal):
    """What the call names does not exist. To a look-up or a deletion, that is an answer."""


class Exists(Fatal):
    """The name is taken, perhaps by an earlier try of the same call."""


class Unsure(BackendError):
    """The call may have taken effect: it timed out, its connection broke, or the provider answered 5xx."""


def shortened(words: str) -> str:
    """A provider's own words, on one line."""
    return " ".join(words.split())[:LONGEST_MESSAGE]
