"""Bodies on their way in and out."""

import json
import re
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import to_json
from rest_framework.negotiation import DefaultContentNegotiation
from rest_framework.renderers import BaseRenderer
from rest_framework.request import Request

from dstackd.core.documents import load_json, load_yaml
from dstackd.core.specs.problems import describe_problems

MAX_LIST_ITEMS = 1000
MAX_EMAIL_LENGTH = 254

Json = dict[str, Any]
Names = Annotated[list[str], Field(max_length=MAX_LIST_ITEMS)]
SearchText = Annotated[str, Field(max_length=MAX_EMAIL_LENGTH)]  # SQLite fails on a very long pattern.
ClientVersion = tuple[int, ...] | None  # None: the latest.
PlanAction = Literal["create", "update"]
BodyT = TypeVar("BodyT", bound=BaseModel)


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True, allow_inf_nan=False)


class InvalidBody(Exception):
    def __init__(self, problems: list[Json]) -> None:
        self.problems = problems


def parse_body(request: Request, model: type[BodyT]) -> BodyT:
    """Read JSON, or YAML if the content type says so. No body is the same as `{}`."""
    load = load_yaml if "yaml" in request.content_type.lower() else load_json
    return _validate(model, load(request.body) if request.body.strip() else {}, place="body")


def parse_query(request: Request, model: type[BodyT], path_parts: dict[str, str]) -> BodyT:
    # Through JSON, so that it meets the same checks for text that cannot be stored.
    return _validate(
        model, load_json(json.dumps(request.query_params.dict() | path_parts).encode()), place="query"
    )


def _validate(model: type[BodyT], values: object, *, place: str) -> BodyT:
    try:
        return model.model_validate(values)
    except ValidationError as error:
        problems = [{**problem, "loc": [place, *problem["loc"]]} for problem in describe_problems(error)]
        raise InvalidBody(problems) from None


def client_version(request: Request) -> ClientVersion:
    match = re.match(r"([0-9]{1,4})\.([0-9]{1,4})\.([0-9]{1,4})", request.META.get("HTTP_X_API_VERSION", ""))
    version = tuple(map(int, match.groups())) if match else ()
    return version if any(version) else None  # A client run from its source calls itself 0.0.0.


class AlwaysJson(DefaultContentNegotiation):
    """DRF would refuse a request for its `Accept` header or its `?format=`. dstack heeds neither."""

    def select_renderer(self, request: Request, renderers: Any, format_suffix: Any = None) -> Any:
        return JsonRenderer(), JsonRenderer.media_type


class JsonRenderer(BaseRenderer):
    media_type = "application/json"
    format = "json"
    charset = None

    def render(self, data: Any, accepted_media_type: Any = None, renderer_context: Any = None) -> bytes:
        return to_json(data)
