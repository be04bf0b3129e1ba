"""A token made with another expires no later than that one, and is named when that one is revoked."""

import secrets
from collections.abc import Collection
from dataclasses import dataclass, field
from datetime import datetime
from uuid import UUID

from django.db.models import QuerySet
from django.utils import timezone

from dstackd.core.changes import atomic_changes
from dstackd.core.errors import Forbidden, NotFound, Refused
from dstackd.core.models import Token, User
from dstackd.core.models.users import DEFAULT_TOKEN_NAME, MAX_TOKEN_NAME_LENGTH

MAX_TOKENS_PER_USER = 100  # Each proxy and gateway holds them all.


@dataclass(frozen=True)
class NewToken:
    row: Token
    secret: str = field(repr=False)  # It cannot be read again.


def generate_token() -> str:
    return secrets.token_hex(24)


def tokens_managed_by(user: User) -> QuerySet[Token]:
    tokens = Token.objects.select_related("user")
    return tokens if user.is_global_admin else tokens.filter(user=user)


def create_token(
    user: User,
    name: str = DEFAULT_TOKEN_NAME,
    *,
    expires_at: datetime | None = None,
    secret: str | None = None,
    actor: User | None,
) -> NewToken:
    """Without `expires_at`, it expires when the actor's own token does, if ever."""
    if not (name.strip() and name.isprintable() and len(name) <= MAX_TOKEN_NAME_LENGTH):
        raise Refused(f"A token's name must be 1 to {MAX_TOKEN_NAME_LENGTH} printable characters.")
    parent = actor.presented_token if actor else None
    secret = secret or generate_token()
    row = Token(
        user=user,
        name=name.strip(),
        digest=Token.digest_of(secret),
        parent=parent,
        origin=_origin(actor),
        expires_at=_expiry(expires_at, parent),
    )
    with atomic_changes(actor) as changes:
        if actor is not None:  # The server must always be able to give a locked-out admin one.
            _make_room(user)
        if parent and not Token.objects.filter(id=parent.id).select_for_update(no_key=True).values_list("id"):
            raise Forbidden(f"Your token '{parent}' has just been revoked.")
        changes.create(row)
        lasting = f"expires at {_in_words(row.expires_at)}" if row.expires_at else "never expires"
        changes.record(f"Token '{row}' created by {row.origin}. It {lasting}", user)
    return NewToken(row, secret)


def revoke_tokens(ids: Collection[UUID], *, actor: User) -> list[Token]:
    """Revoke all or none. Return the tokens that were made with them, even at a remove, and still work."""
    with atomic_changes(actor) as changes:
        found = tokens_managed_by(actor).filter(id__in=ids).order_by("id")
        doomed = list(found.select_for_update(of=["self"]))
        if missing := set(ids) - {token.id for token in doomed}:
            raise NotFound(f"Token {min(missing)} does not exist, or is another user's.")
        offspring = _offspring_of(ids)
        for token in doomed:
            changes.record(f"Token '{token}' revoked", token.user)
        erase_tokens(Token.objects.filter(id__in=ids))
    survivors = tokens_managed_by(actor) & Token.objects.working().filter(id__in=offspring)
    return list(survivors.order_by("created_at"))


def erase_tokens(tokens: QuerySet[Token]) -> None:
    """Their children pass to their parents, so that nobody covers a trail by revoking a step of it."""
    for token_id in list(tokens.values_list("id", flat=True)):
        own = Token.objects.filter(id=token_id)
        Token.objects.filter(parent=token_id).update(parent=own.values("parent"))
        own.delete()


def _offspring_of(ids: Collection[UUID]) -> list[UUID]:
    offspring: list[UUID] = []
    while ids := list(Token.objects.filter(parent__in=ids).values_list("id", flat=True)):
        offspring += ids
    return offspring


def _origin(actor: User | None) -> str:
    if actor is None:
        return "the server"
    return f"{actor} with the token '{actor.presented_token}'" if actor.presented_token else actor.name


def _expiry(wanted: datetime | None, parent: Token | None) -> datetime | None:
    latest = parent.expires_at if parent else None
    if wanted is None:
        return latest
    if wanted <= timezone.now():
        raise Refused(f"A token cannot expire at {_in_words(wanted)}, which has passed. Give a later time.")
    if latest is not None and wanted > latest:
        raise Refused(
            f"Your token '{parent}' expires at {_in_words(latest)}, and cannot make one that lasts longer. "
            "Give an earlier time, or sign in another way."
        )
    return wanted


def _make_room(user: User) -> None:
    # Locked, so that requests at once count one by one.
    if not User.objects.existing().filter(id=user.id).select_for_update(no_key=True).values_list("id"):
        raise NotFound(f"User '{user}' does not exist.")
    if user.tokens.count() >= MAX_TOKENS_PER_USER:
        erase_tokens(user.tokens.filter(expires_at__lte=timezone.now()))
        if user.tokens.count() >= MAX_TOKENS_PER_USER:
            raise Refused(f"User '{user}' has {MAX_TOKENS_PER_USER} tokens, the limit. Revoke one first.")


def _in_words(moment: datetime) -> str:
    return f"{moment:%Y-%m-%d %H:%M:%S} UTC"
