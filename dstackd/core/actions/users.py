from collections.abc import Collection
from uuid import UUID

from django.db import IntegrityError
from django.utils import timezone

from dstackd.core.actions.members import keep_project_admins
from dstackd.core.actions.tokens import NewToken, create_token, erase_tokens
from dstackd.core.changes import atomic_changes
from dstackd.core.encryption import encrypt
from dstackd.core.errors import AlreadyExists, NotFound, Refused
from dstackd.core.models import GlobalRole, PublicKey, User
from dstackd.core.names import USER_NAME
from dstackd.core.ssh_keys import generate_key_pair, parse_public_key


def get_user(name: str) -> User:
    user = User.objects.existing().filter(name=name).first()
    if user is None:
        raise NotFound(f"User '{name}' does not exist.")
    return user


def create_user(
    name: str, *, global_role: GlobalRole, email: str = "", is_active: bool = True, actor: User | None
) -> User:
    """Create a user with an SSH key pair, and no token yet."""
    USER_NAME.check("user", name)
    user = User(name=name, global_role=global_role, email=email, is_active=is_active)
    user.set_unusable_password()
    _give_key_pair(user)
    try:
        with atomic_changes(actor) as changes:
            changes.create(user)
            changes.record(f"User created with the global role {global_role}", user)
    except IntegrityError:
        raise AlreadyExists(f"User '{name}' already exists.") from None
    return user


def update_user(user: User, *, global_role: GlobalRole, email: str, is_active: bool, actor: User) -> None:
    with atomic_changes(actor) as changes:
        if global_role != GlobalRole.ADMIN or not is_active:
            _keep_an_admin(without=[user])
        # The address decides who may become this user by single sign-on.
        is_readdressed = not User.objects.filter(id=user.id, email=email).exists()
        user.global_role, user.email, user.is_active = global_role, email, is_active
        user.save(update_fields=["global_role", "email", "is_active"])
        changes.record(f"User updated: {global_role}, {'active' if is_active else 'inactive'}", user)
        if is_readdressed:
            changes.record(f"User's e-mail address is now {email or 'unset'}", user)


def delete_users(names: Collection[str], *, actor: User) -> None:
    """Their runs and events keep their name, and a new user may take it."""
    users = [get_user(name) for name in set(names)]
    with atomic_changes(actor) as changes:
        _keep_an_admin(without=users)
        keep_project_admins(without=users)
        for user in users:
            erase_tokens(user.tokens.all())
            user.identities.all().delete()
            user.public_keys.all().delete()
            user.memberships.all().delete()
            user.is_active, user.deleted_at = False, timezone.now()
            user.save(update_fields=["is_active", "deleted_at"])
            changes.record("User deleted", user)


def add_token(user: User, token: str | None = None, *, actor: User | None) -> str:
    """Return a new token with the default name. It cannot be read again."""
    return create_token(user, secret=token, actor=actor).secret


def refresh_token(user: User, *, actor: User | None) -> NewToken:
    """Replace all of the user's tokens with a new one, and end their admin sessions."""
    with atomic_changes(actor) as changes:
        end_sessions(user)  # Locks the user's row, so of two refreshes only the later token is left.
        in_use = [actor.presented_token.id] if actor and actor.presented_token else []
        erase_tokens(user.tokens.exclude(id__in=in_use))  # First, in case they are at the limit.
        new = create_token(user, actor=actor)
        erase_tokens(user.tokens.exclude(id=new.row.id))
        changes.record("Token refreshed: all others are revoked", user)
    return new


def end_sessions(user: User) -> None:
    user.set_unusable_password()
    user.save(update_fields=["password"])


def refresh_ssh_key(user: User, *, actor: User) -> None:
    with atomic_changes(actor) as changes:
        _give_key_pair(user)
        user.save(update_fields=["ssh_public_key", "encrypted_ssh_private_key"])
        changes.record("SSH key refreshed", user)


def add_public_key(user: User, text: str, *, name: str | None) -> PublicKey:
    parsed = parse_public_key(text)
    name = name or parsed.comment[:200] or parsed.fingerprint
    key = PublicKey(user=user, name=name, type=parsed.type, key=parsed.key, fingerprint=parsed.fingerprint)
    try:
        with atomic_changes(user) as changes:
            changes.create(key)
            changes.record(f"Public key added: {key.fingerprint}", user)
    except IntegrityError:
        raise AlreadyExists(f"You already have the key {key.fingerprint}.") from None
    return key


def delete_public_keys(user: User, ids: Collection[UUID]) -> None:
    with atomic_changes(user) as changes:
        keys = user.public_keys.filter(id__in=ids)
        for key in keys:
            changes.record(f"Public key deleted: {key.fingerprint}", user)
        keys.delete()


def _give_key_pair(user: User) -> None:
    pair = generate_key_pair(f"{user.name}@dstackd")
    user.ssh_public_key, user.encrypted_ssh_private_key = pair.public, encrypt(pair.private)


def _keep_an_admin(*, without: Collection[User]) -> None:
    # Locked, so that two admins cannot remove each other at once.
    admins = User.objects.filter(global_role=GlobalRole.ADMIN, is_active=True).order_by("id")
    if not set(admins.select_for_update(no_key=True)) - set(without):
        raise Refused("That would leave no active global admin. Make another user one first.")
