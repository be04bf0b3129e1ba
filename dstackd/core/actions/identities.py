"""Which user a person is, once the provider has vouched for them. Only their first visit goes by e-mail."""

import re
from dataclasses import dataclass
from itertools import chain, count

from django.conf import settings
from django.db import IntegrityError, transaction

from dstackd.core.actions.sign_ins import record_sign_in
from dstackd.core.actions.users import create_user
from dstackd.core.changes import atomic_changes
from dstackd.core.errors import AlreadyExists, Refused
from dstackd.core.models import GlobalRole, Identity, User

_LONGEST_STEM = 50
_RESERVED_NAMES = {"admin"}  # Whoever has it at the next start gets the server's own token.


@dataclass(frozen=True)
class Person:
    issuer: str
    subject: str
    verified_email: str | None


def sign_in_as(person: Person, *, address: str, to: str) -> User:
    user = _known_user(person) or _welcome(person)
    if not user.is_active:
        record_sign_in(user, f"Single sign-on from {address} refused: the user is inactive", actor=None)
        raise Refused(f"User '{user}' is inactive. Ask a global admin.")
    record_sign_in(user, f"Signed in to {to} from {address} by single sign-on", actor=user)
    return user


def unlink_identities(user: User, *, actor: User) -> None:
    """Their next single sign-on goes by e-mail again."""
    with atomic_changes(actor) as changes:
        if user.identities.all().delete()[0]:
            changes.record("Single sign-on unlinked", user)


def _known_user(person: Person) -> User | None:
    return User.objects.filter(identities__issuer=person.issuer, identities__subject=person.subject).first()


def _welcome(person: Person) -> User:
    if person.verified_email is None:
        raise Refused("The provider gave no verified e-mail address for you. Verify yours there first.")
    try:
        with transaction.atomic():
            user = _user_with(person.verified_email, person) or _new_user(person.verified_email)
            with atomic_changes() as changes:
                changes.create(Identity(user=user, issuer=person.issuer, subject=person.subject))
                changes.record(f"Single sign-on linked to '{person.subject}' at {person.issuer}", user)
    except (IntegrityError, AlreadyExists):
        raise Refused("Another sign-in got in the way of this one. Try again.") from None
    return user


def _user_with(email: str, person: Person) -> User | None:
    users = list(User.objects.existing().filter(email__iexact=email)[:2])
    if len(users) > 1:
        raise Refused(f"Several users have the address {email}. Ask a global admin to leave it to one.")
    if users and users[0].identities.filter(issuer=person.issuer).exists():
        raise Refused(
            f"The user with the address {email} is linked to another account at the provider. "
            "Ask a global admin to unlink it."
        )
    return users[0] if users else None


def _new_user(email: str) -> User:
    local_part, _, domain = email.lower().rpartition("@")
    if not {"*", domain} & set(settings.OIDC_DOMAINS):
        raise Refused(
            f"No user has the address {email}, and DSTACKD_OIDC_DOMAINS does not name {domain}. "
            "Ask a global admin to create your user."
        )
    stem = re.sub(r"[^a-z0-9_-]", "-", local_part)[:_LONGEST_STEM]
    # A deleted user's name too, which their runs and events still show.
    names = User.objects.filter(name__istartswith=stem).values_list("name", flat=True)
    taken = _RESERVED_NAMES | {name.lower() for name in names}
    name = next(name for name in chain([stem], (f"{stem}-{n}" for n in count(2))) if name not in taken)
    return create_user(name, global_role=GlobalRole.USER, email=email, actor=None)
