from dstackd.core.access import Access, secrets_role
from dstackd.core.actions import secrets
from dstackd.core.api.routes import ProjectCall, Routes
from dstackd.core.api.wire import Body, Json, Names
from dstackd.core.models import Secret

routes = Routes()


class GetSecretBody(Body):
    name: str


class SetSecretBody(GetSecretBody):
    value: str


class DeleteSecretsBody(Body):
    secrets_names: Names


def keepers(access: Access) -> None:
    access.require(secrets_role())


@routes.project("secrets/list", keepers)
def list_secrets(call: ProjectCall) -> list[Json]:
    return [_present(secret) for secret in call.project.secrets.order_by("name")]


@routes.project("secrets/get", keepers)
def get_secret(call: ProjectCall, body: GetSecretBody) -> Json:
    secret = secrets.get_secret(call.project, body.name)
    return _present(secret) | {"value": secret.value}


@routes.project("secrets/create_or_update", keepers)
def set_secret(call: ProjectCall, body: SetSecretBody) -> Json:
    return _present(secrets.set_secret(call.project, body.name, body.value, actor=call.user))


@routes.project("secrets/delete", keepers)
def delete_secrets(call: ProjectCall, body: DeleteSecretsBody) -> None:
    secrets.delete_secrets(call.project, body.secrets_names, actor=call.user)


def _present(secret: Secret) -> Json:
    return {"id": secret.id, "name": secret.name, "value": None}
