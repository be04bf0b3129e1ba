from collections.abc import Callable
from typing import Annotated, Any

from pydantic import ConfigDict, GetJsonSchemaHandler, TypeAdapter, model_validator
from pydantic_core import CoreSchema
from typing_extensions import TypedDict

from backends import actions
from backends.configs import InvalidConfig, present_config, present_public, present_yaml, read_yaml_entry
from backends.models import Account
from backends.protocol import BackendConfig
from backends.registry import backend_types
from backends.types import BackendType
from dstackd.core.api.routes import ADMINS, Call, ProjectCall, Routes
from dstackd.core.api.wire import Body, InvalidBody, Json, Names
from dstackd.core.models import Project
from dstackd.core.specs.schemas import JsonSchema, holding

routes = Routes()


class TypedBody(Body):
    type: str


class ConfigBody(TypedBody):
    """Its other fields are those of the backend that it names. An update may leave out `creds`."""

    model_config = ConfigDict(extra="allow")

    @model_validator(mode="before")
    @classmethod
    def _know_no_field_without_a_type(cls, value: Any) -> Any:
        return value if isinstance(value, dict) and "type" in value else TypedBody.model_validate(value)

    @classmethod
    def __get_pydantic_json_schema__(cls, schema: CoreSchema, handler: GetJsonSchemaHandler) -> JsonSchema:
        from backends.aws.config import AwsConfig
        from backends.gcp.config import GcpConfig

        described = handler(schema)
        known = [handler(TypeAdapter(config).core_schema) for config in (AwsConfig, GcpConfig)]
        other = {"description": "An update without `creds`, or a backend of another type."}
        handler.resolve_ref_schema(described)["anyOf"] = [*known, other]
        return described


class YamlBody(Body):
    config_yaml: str


class DeleteBackendsBody(Body):
    backends_names: Names


class YamlReply(TypedDict):
    name: str
    config_yaml: str


ConfigReply = Annotated[Json, holding(BackendConfig)]


@routes.server("backends/list_types")
def list_types(call: Call) -> list[BackendType]:
    """List the types of backend that this server has."""
    return backend_types()


@routes.project("backends/create", ADMINS)
def create_backend(call: ProjectCall, body: ConfigBody) -> ConfigReply:
    """Add a backend, once its provider has accepted the credentials."""
    return _save(actions.create_backend, call, body)


@routes.project("backends/update", ADMINS)
def update_backend(call: ProjectCall, body: ConfigBody) -> ConfigReply:
    """Replace a backend's configuration. A secret that is sent as `(hidden)` is kept."""
    return _save(actions.update_backend, call, body)


@routes.project("backends/create_yaml", ADMINS)
def create_from_yaml(call: ProjectCall, body: YamlBody) -> None:
    """Add a backend from YAML."""
    actions.create_backend(call.project, read_yaml_entry(body.config_yaml), actor=call.user)


@routes.project("backends/update_yaml", ADMINS)
def update_from_yaml(call: ProjectCall, body: YamlBody) -> None:
    """Replace a backend's configuration from YAML."""
    actions.update_backend(call.project, read_yaml_entry(body.config_yaml), actor=call.user)


@routes.project("backends/delete", ADMINS)
def delete_backends(call: ProjectCall, body: DeleteBackendsBody) -> None:
    """Delete backends."""
    actions.delete_backends(call.project, body.backends_names, actor=call.user)


@routes.project("backends/<str:backend_name>/config_info", ADMINS)
def get_config(call: ProjectCall) -> ConfigReply:
    """Get a backend's configuration, with its secrets hidden."""
    return present_config(_named_account(call))


@routes.project("backends/<str:backend_name>/get_yaml", ADMINS)
def get_yaml(call: ProjectCall) -> YamlReply:
    """Get a backend's configuration as YAML, with its secrets hidden."""
    account = _named_account(call)
    return {"name": account.name, "config_yaml": present_yaml(account)}


def present_backends(project: Project, **_: Any) -> Json:
    """The `backends` of a project, which its members see."""
    accounts = Account.objects.existing().filter(project=project).order_by("name")
    return {"backends": [{"name": it.name, "config": present_public(it)} for it in accounts]}


def _save(action: Callable[..., Account], call: ProjectCall, body: ConfigBody) -> Json:
    try:
        return present_config(action(call.project, body.model_dump(), actor=call.user))
    except InvalidConfig as error:
        raise InvalidBody([it | {"loc": ["body", *it["loc"]]} for it in error.problems]) from None


def _named_account(call: ProjectCall) -> Account:
    name = call.request.parser_context["kwargs"]["backend_name"].lower()
    # From Python 3.11 on, the 0.20.7 client puts `BackendType.AWS` in the path.
    return actions.get_account(call.project, name.removeprefix("backendtype."))
