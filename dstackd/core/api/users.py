from datetime import datetime
from typing import Annotated, cast
from uuid import UUID

from django.db import transaction
from pydantic import Field
from typing_extensions import TypedDict

from dstackd.core.access import require_global_admin
from dstackd.core.actions import tokens, users
from dstackd.core.api.paging import NamedPage
from dstackd.core.api.routes import Call, Routes
from dstackd.core.api.wire import MAX_EMAIL_LENGTH, MAX_LIST_ITEMS, Body, Names
from dstackd.core.encryption import decrypt
from dstackd.core.models import GlobalRole, PublicKey, Token, User

routes = Routes()


class UsernameBody(Body):
    username: str


class UserBody(UsernameBody):
    global_role: GlobalRole
    email: Annotated[str, Field(max_length=MAX_EMAIL_LENGTH)] | None = None
    active: bool = True


class DeleteUsersBody(Body):
    users: Names


class AddPublicKeyBody(Body):
    key: str
    name: Annotated[str, Field(max_length=200)] | None = None


class DeletePublicKeysBody(Body):
    ids: Annotated[list[UUID], Field(max_length=MAX_LIST_ITEMS)]


class UserPermissions(TypedDict):
    can_create_projects: bool


class UserReply(TypedDict):
    id: UUID
    username: str
    created_at: datetime
    global_role: GlobalRole
    email: str | None
    active: bool
    permissions: UserPermissions
    ssh_public_key: str


class CountedUsers(TypedDict):
    total_count: int
    users: list[UserReply]


class Credentials(TypedDict):
    token: str
    expires_at: datetime | None


class UserWithCredentials(UserReply):
    creds: Credentials
    ssh_private_key: str | None


class PublicKeyReply(TypedDict):
    id: UUID
    added_at: datetime
    name: str
    type: str
    fingerprint: str


@routes.server("users/list")
def list_users(call: Call, body: NamedPage) -> list[UserReply] | CountedUsers:
    """List all users for a global admin, and only the caller for anyone else."""
    visible = User.objects.existing() if call.user.is_global_admin else User.objects.filter(id=call.user.id)
    return cast(
        list[UserReply] | CountedUsers, body.answer("users", visible, lambda it: {**present_user(it)})
    )


@routes.server("users/get_my_user")
def get_my_user(call: Call) -> UserWithCredentials:
    """Get the caller, with the token that was sent and their SSH key pair."""
    return present_credentials(call.user, call.token, call.user.presented_token, is_owner=True)


@routes.server("users/get_user")
def get_user(call: Call, body: UsernameBody) -> UserReply:
    """Get yourself or, as a global admin, anyone."""
    return present_user(self_or_anyone_for_admins(call, body.username))


@routes.server("users/create", admins_only=True)
@transaction.atomic
def create_user(call: Call, body: UserBody) -> UserWithCredentials:
    """Create a user with a first token, which is shown only here and expires when the caller's does."""
    user = users.create_user(
        body.username,
        global_role=body.global_role,
        email=body.email or "",
        is_active=body.active,
        actor=call.user,
    )
    new = tokens.create_token(user, actor=call.user)
    return present_credentials(user, new.secret, new.row, is_owner=False)


@routes.server("users/update", admins_only=True)
def update_user(call: Call, body: UserBody) -> UserReply:
    """Set a user's global role, e-mail address and whether they are active."""
    user = users.get_user(body.username)
    users.update_user(
        user, global_role=body.global_role, email=body.email or "", is_active=body.active, actor=call.user
    )
    return present_user(user)


@routes.server("users/delete", admins_only=True)
def delete_users(call: Call, body: DeleteUsersBody) -> None:
    """Delete users, unless that would leave the server or a project without an admin."""
    users.delete_users(body.users, actor=call.user)


@routes.server("users/refresh_token")
def refresh_token(call: Call, body: UsernameBody) -> UserWithCredentials:
    """Replace all of a user's tokens with one, which expires when the caller's does."""
    user = self_or_anyone_for_admins(call, body.username)
    new = users.refresh_token(user, actor=call.user)
    return present_credentials(user, new.secret, new.row, is_owner=user == call.user)


@routes.server("users/refresh_ssh_key")
def refresh_ssh_key(call: Call, body: UsernameBody) -> UserWithCredentials:
    """Replace the SSH key pair that the server made for a user."""
    user = self_or_anyone_for_admins(call, body.username)
    users.refresh_ssh_key(user, actor=call.user)
    if user == call.user:
        return present_credentials(user, call.token, call.user.presented_token, is_owner=True)
    return present_credentials(user, "", None, is_owner=False)


@routes.server("users/public_keys/list")
def list_public_keys(call: Call) -> list[PublicKeyReply]:
    """List your own SSH public keys."""
    return [_present_public_key(key) for key in call.user.public_keys.order_by("-added_at")]


@routes.server("users/public_keys/add")
def add_public_key(call: Call, body: AddPublicKeyBody) -> PublicKeyReply:
    """Add an SSH public key with which you may attach."""
    return _present_public_key(users.add_public_key(call.user, body.key, name=body.name))


@routes.server("users/public_keys/delete")
def delete_public_keys(call: Call, body: DeletePublicKeysBody) -> None:
    """Delete SSH public keys of your own."""
    users.delete_public_keys(call.user, body.ids)


def present_user(user: User) -> UserReply:
    return {
        "id": user.id,
        "username": user.name,
        "created_at": user.created_at,
        "global_role": GlobalRole(user.global_role),
        "email": user.email or None,
        "active": user.is_active,
        "permissions": {"can_create_projects": True},
        "ssh_public_key": user.ssh_public_key,
    }


def present_credentials(
    user: User, secret: str, token: Token | None, *, is_owner: bool
) -> UserWithCredentials:
    """A token is shown when it is made, or echoed to its bearer. A private key goes to its owner alone."""
    return {
        **present_user(user),
        "creds": {"token": secret, "expires_at": token.expires_at if token else None},
        "ssh_private_key": decrypt(user.encrypted_ssh_private_key) if is_owner else None,
    }


def _present_public_key(key: PublicKey) -> PublicKeyReply:
    return {
        "id": key.id,
        "added_at": key.added_at,
        "name": key.name,
        "type": key.type,
        "fingerprint": key.fingerprint,
    }


def self_or_anyone_for_admins(call: Call, name: str) -> User:
    if name != call.user.name:
        require_global_admin(call.user)
    return users.get_user(name)
