from typing import Annotated
from uuid import UUID

from django.db import transaction
from pydantic import Field

from dstackd.core.access import require_global_admin
from dstackd.core.actions import users
from dstackd.core.api.paging import NamedPage
from dstackd.core.api.routes import Call, Routes
from dstackd.core.api.wire import MAX_EMAIL_LENGTH, MAX_LIST_ITEMS, Body, Json, Names
from dstackd.core.encryption import decrypt
from dstackd.core.models import GlobalRole, PublicKey, User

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


@routes.server("users/list")
def list_users(call: Call, body: NamedPage) -> Json | list[Json]:
    visible = User.objects.existing() if call.user.is_global_admin else User.objects.filter(id=call.user.id)
    return body.answer("users", visible, present_user)


@routes.server("users/get_my_user")
def get_my_user(call: Call) -> Json:
    return _present_with_credentials(call.user, call)


@routes.server("users/get_user")
def get_user(call: Call, body: UsernameBody) -> Json:
    return present_user(_self_or_anyone_for_admins(call, body.username))


@routes.server("users/create", admins_only=True)
@transaction.atomic
def create_user(call: Call, body: UserBody) -> Json:
    user = users.create_user(
        body.username,
        global_role=body.global_role,
        email=body.email or "",
        is_active=body.active,
        actor=call.user,
    )
    return _present_with_credentials(user, call, new_token=users.add_token(user, actor=call.user))


@routes.server("users/update", admins_only=True)
def update_user(call: Call, body: UserBody) -> Json:
    user = users.get_user(body.username)
    users.update_user(
        user, global_role=body.global_role, email=body.email or "", is_active=body.active, actor=call.user
    )
    return present_user(user)


@routes.server("users/delete", admins_only=True)
def delete_users(call: Call, body: DeleteUsersBody) -> None:
    users.delete_users(body.users, actor=call.user)


@routes.server("users/refresh_token")
def refresh_token(call: Call, body: UsernameBody) -> Json:
    user = _self_or_anyone_for_admins(call, body.username)
    return _present_with_credentials(user, call, new_token=users.refresh_token(user, actor=call.user))


@routes.server("users/refresh_ssh_key")
def refresh_ssh_key(call: Call, body: UsernameBody) -> Json:
    user = _self_or_anyone_for_admins(call, body.username)
    users.refresh_ssh_key(user, actor=call.user)
    return _present_with_credentials(user, call)


@routes.server("users/public_keys/list")
def list_public_keys(call: Call) -> list[Json]:
    return [_present_public_key(key) for key in call.user.public_keys.order_by("-added_at")]


@routes.server("users/public_keys/add")
def add_public_key(call: Call, body: AddPublicKeyBody) -> Json:
    return _present_public_key(users.add_public_key(call.user, body.key, name=body.name))


@routes.server("users/public_keys/delete")
def delete_public_keys(call: Call, body: DeletePublicKeysBody) -> None:
    users.delete_public_keys(call.user, body.ids)


def present_user(user: User) -> Json:
    return {
        "id": user.id,
        "username": user.name,
        "created_at": user.created_at,
        "global_role": user.global_role,
        "email": user.email or None,
        "active": user.is_active,
        "permissions": {"can_create_projects": True},
        "ssh_public_key": user.ssh_public_key,
    }


def _present_with_credentials(user: User, call: Call, *, new_token: str | None = None) -> Json:
    """A token is shown when it is made, or echoed to its bearer. A private key goes to its owner alone."""
    is_caller = user == call.user
    return present_user(user) | {
        "creds": {"token": new_token or (call.token if is_caller else "")},
        "ssh_private_key": decrypt(user.encrypted_ssh_private_key) if is_caller else None,
    }


def _present_public_key(key: PublicKey) -> Json:
    return {name: getattr(key, name) for name in ("id", "added_at", "name", "type", "fingerprint")}


def _self_or_anyone_for_admins(call: Call, name: str) -> User:
    if name != call.user.name:
        require_global_admin(call.user)
    return users.get_user(name)
