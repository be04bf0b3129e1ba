"""Signing in with a name and a token. Failures are counted in the database, for all processes."""

import logging
import math
from datetime import datetime, timedelta

from django.db.models import QuerySet

from dstackd.core.changes import atomic_changes
from dstackd.core.errors import Refused
from dstackd.core.models import SignInAttempt, Token, User

WINDOW = timedelta(minutes=15)
FAILURES_PER_SOURCE = 10
FAILURES_PER_NAME = 20

logger = logging.getLogger(__name__)


class Throttled(Refused):
    def __init__(self, wait: timedelta) -> None:
        self.seconds = max(math.ceil(wait.total_seconds()), 1)
        super().__init__(f"Too many sign-ins have failed. Try again in {math.ceil(self.seconds / 60)} min.")


def sign_in_with_token(name: str, token: str, *, address: str, source: str) -> User:
    """`source` is what failures count against: the client's network, or a browser that is known."""
    attempt = _begin(SignInAttempt(source=source, name_digest=Token.digest_of(name)))
    user = Token.holder_of(token)
    if user is None or user.name != name:
        logger.warning("A sign-in from %s failed", address)
        if named := User.objects.existing().filter(name=name).first():
            record_sign_in(named, f"Sign-in from {address} failed", actor=None)
        raise Refused("That is not the name and token of an active user. The token may have expired.")
    attempt.delete()
    record_sign_in(user, f"Signed in from {address} with the token '{user.presented_token}'", actor=user)
    return user


def record_sign_in(user: User, message: str, *, actor: User | None) -> None:
    with atomic_changes(actor) as changes:
        changes.record(message, user)


def _begin(attempt: SignInAttempt) -> SignInAttempt:
    """It is stored as a failure before it is checked, so attempts made at once cannot pass the limit."""
    _refuse_if_over_limit(attempt)  # A flood is turned away without a write.
    SignInAttempt.objects.filter(made_at__lte=attempt.made_at - WINDOW).delete()
    attempt.save()
    try:
        _refuse_if_over_limit(attempt)
    except Throttled:
        attempt.delete()
        raise
    return attempt


def _refuse_if_over_limit(attempt: SignInAttempt) -> None:
    """A name over its limit still leaves each source one try, so that no stranger can lock its owner out."""
    recent = SignInAttempt.objects.filter(made_at__gt=attempt.made_at - WINDOW).exclude(id=attempt.id)
    of_source, of_name = recent.filter(source=attempt.source), recent.filter(name_digest=attempt.name_digest)
    free_at = max(
        _drops_below(of_source, FAILURES_PER_SOURCE, attempt.made_at),
        min(
            _drops_below(of_name, FAILURES_PER_NAME, attempt.made_at),
            _drops_below(of_source & of_name, 1, attempt.made_at),
        ),
    )
    if free_at > attempt.made_at:
        raise Throttled(free_at - attempt.made_at)


def _drops_below(attempts: QuerySet[SignInAttempt], limit: int, now: datetime) -> datetime:
    """When fewer than `limit` of them will be left in the window."""
    deciding = attempts.order_by("-made_at").values_list("made_at", flat=True)[limit - 1 : limit]
    return next((made_at + WINDOW for made_at in deciding), now)
