"""The `model` of a service, which the proxy offers through an OpenAI-compatible API."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from dstackd.core.specs.base import Spec
from dstackd.core.specs.schemas import Shorthand, text_like
from dstackd.core.specs.unions import tagged


class OpenAiModel(Spec):
    type: Literal["chat"] = "chat"
    format: Literal["openai"]
    name: str
    prefix: str = "/v1"


class TgiModel(Spec):
    type: Literal["chat"] = "chat"
    format: Literal["tgi"]
    name: str
    chat_template: str | None = None
    eos_token: str | None = None


def _expand_name(value: Any) -> Any:
    return {"format": "openai", "name": value} if isinstance(value, str) else value


ChatModel = Annotated[
    OpenAiModel | TgiModel,
    tagged("format", {"openai": OpenAiModel, "tgi": TgiModel}),
    BeforeValidator(_expand_name),
    Shorthand(text_like("model-name")),
]
