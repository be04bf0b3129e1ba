from uuid import UUID

from typing_extensions import TypedDict

from dstackd.core.access import Access, secrets_role
from dstackd.core.actions import secrets
from dstackd.core.api.routes import ProjectCall, Routes
from dstackd.core.api.wire import Body, Names
from dstackd.core.models import Secret

routes = Routes()


class GetSecretBody(Body):
    name: str


class SetSecretBody(GetSecretBody):
    value: str


class DeleteSecretsBody(Body):
    secrets_names: Names


class SecretReply(TypedDict):
    id: UUID
    name: str
    value: str | None
    """Only `secrets/get` gives it."""


def keepers(access: Access) -> None:
    """The project's admins, and its managers if the server lets them manage secrets."""
    access.require(secrets_role())


@routes.project("secrets/list", keepers)
def list_secrets(call: ProjectCall) -> list[SecretReply]:
    """List the secrets, without their values."""
    return [_present(secret) for secret in call.project.secrets.order_by("name")]


@routes.project("secrets/get", keepers)
def get_secret(call: ProjectCall, body: GetSecretBody) -> SecretReply:
    """Get a secret with its value."""
    secret = secrets.get_secret(call.project, body.name)
    return {**_present(secret), "value": secret.value}


@routes.project("secrets/create_or_update", keepers)
def set_secret(call: ProjectCall, body: SetSecretBody) -> SecretReply:
    """Create a secret, or replace its value."""
    return _present(secrets.set_secret(call.project, body.name, body.value, actor=call.user))


@routes.project("secrets/delete", keepers)
def delete_secrets(call: ProjectCall, body: DeleteSecretsBody) -> None:
    """Delete secrets."""
    secrets.delete_secrets(call.project, body.secrets_names, actor=call.user)


def _present(secret: Secret) -> SecretReply:
    return {"id": secret.id, "name": secret.name, "value": None}
