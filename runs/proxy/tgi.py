"""OpenAI's chat, translated to and from the `generate` routes of Text Generation Inference."""

import time
from collections.abc import AsyncIterator
from typing import Annotated, Any, Literal, Self
from uuid import uuid4

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import from_json, to_json

from runs.proxy.callers import Caller
from runs.proxy.connections import Broken, Connection, Request
from runs.proxy.failures import Failure, Headers
from runs.specs.chat_models import TgiModel

MAX_ANSWER_BYTES = 32 * 2**20
_EVENT_STREAM = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_NOT_A_GENERATION = "The model's answer is not that of Text Generation Inference. Check its `format`."


class _Text(BaseModel):
    type: Literal["text"]
    text: str


class _Message(BaseModel):
    role: str
    content: str | list[_Text]


class _StreamOptions(BaseModel):
    include_usage: bool = False


class Chat(BaseModel):
    """The fields that can be honoured."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    model: str
    messages: Annotated[list[_Message], Field(min_length=1)]
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    n: Annotated[int, Field(ge=1)] = 1
    seed: int | None = None
    stop: str | list[str] = []
    temperature: float = 1.0
    top_p: float = 1.0
    frequency_penalty: float = 0.0
    user: str = ""

    @classmethod
    def parse(cls, fields: dict[str, Any]) -> Self:
        # Clients fill in what they do not use with null, 0 or an empty list.
        given = {
            name: value
            for name, value in fields.items()
            if value or (name in cls.model_fields and value is not None)
        }
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            problem = error.errors()[0]
            name = str(problem["loc"][0])[:100]
            if problem["type"] == "extra_forbidden":
                raise Failure(400, f"A model with `format: tgi` cannot honour `{name}`. Remove it.") from None
            raise Failure(400, f"`{name}` is not valid: {problem['msg']}.") from None

    @property
    def path(self) -> bytes:
        return b"/generate_stream" if self.stream else b"/generate"

    def plain_messages(self) -> list[dict[str, str]]:
        return [
            {
                "role": each.role,
                "content": each.content
                if isinstance(each.content, str)
                else "".join(part.text for part in each.content),
            }
            for each in self.messages
        ]

    def stops(self, model: TgiModel) -> list[str]:
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        return list(dict.fromkeys(filter(None, [*stops, model.eos_token])))

    def to_request(self, prompt: str, model: TgiModel, headers: Headers) -> Request:
        # TGI refuses a temperature of 0 and a `top_p` of 1, and samples whenever either is given.
        is_sampled = self.temperature != 0
        parameters = {
            "do_sample": is_sampled,
            "temperature": self.temperature if is_sampled else None,
            "top_p": self.top_p if is_sampled and self.top_p != 1 else None,
            "frequency_penalty": self.frequency_penalty or None,
            "max_new_tokens": self.max_tokens
            if self.max_completion_tokens is None
            else self.max_completion_tokens,
            "stop": self.stops(model),
            "seed": self.seed,
            "best_of": self.n if self.n > 1 else None,
            "details": True,
            "decoder_input_details": not self.stream,  # The only way to count the prompt's tokens.
        }
        given = {name: value for name, value in parameters.items() if value is not None}
        body = to_json({"inputs": prompt, "parameters": given})
        kept = [(name, value) for name, value in headers if not name.startswith((b"accept", b"content-"))]
        return Request("POST", self.path, [*kept, (b"content-type", b"application/json")], body, len(body))


class _Sequence(BaseModel):
    finish_reason: str
    generated_tokens: int
    generated_text: str = ""

    @property
    def reason(self) -> str:
        return "length" if self.finish_reason == "length" else "stop"


class _Details(_Sequence):
    prefill: list[Any] = []
    input_length: int = 0
    best_of_sequences: list[_Sequence] | None = None

    def usage(self) -> dict[str, int]:
        prompt = len(self.prefill) or self.input_length
        completion = sum(each.generated_tokens for each in (self, *(self.best_of_sequences or ())))
        return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


class _Generation(BaseModel):
    generated_text: str
    details: _Details


class _Token(BaseModel):
    text: str
    special: bool = False


class _Event(BaseModel):
    token: _Token
    details: _Details | None = None


async def translate(connection: Connection, caller: Caller, chat: Chat, model: TgiModel) -> None:
    envelope = {"id": f"chatcmpl-{uuid4().hex}", "created": int(time.time()), "model": chat.model}
    try:
        if connection.answer.status != 200:
            status = connection.answer.status
            raise Failure(status if status >= 400 else 502, _error_in(await _read_all(connection)))
        if chat.stream:
            await _stream(_chunks(connection, chat, chat.stops(model)), caller, envelope)
        else:
            await caller.reply(200, envelope | _completion(await _read_all(connection), chat.stops(model)))
    except Broken as error:
        raise Failure(502, f"The model's replica {error}.") from None


def _completion(content: bytes, stops: list[str]) -> dict[str, Any]:
    try:
        generation = _Generation.model_validate_json(content)
    except ValidationError:
        raise Failure(502, _NOT_A_GENERATION) from None
    details = generation.details
    details.generated_text = generation.generated_text
    choices = [
        {
            "index": index,
            "message": {"role": "assistant", "content": _before_stop(each.generated_text, stops)},
            "finish_reason": each.reason,
        }
        for index, each in enumerate([details, *(details.best_of_sequences or ())])
    ]
    return {"object": "chat.completion", "choices": choices, "usage": details.usage()}


async def _stream(chunks: AsyncIterator[dict[str, Any]], caller: Caller, envelope: dict[str, Any]) -> None:
    envelope = envelope | {"object": "chat.completion.chunk"}
    first = await anext(chunks)  # TGI refuses a request in its first event, and that deserves a status.
    await caller.begin(200, _EVENT_STREAM)
    await caller.write(_event(envelope | first))
    try:
        async for chunk in chunks:
            await caller.write(_event(envelope | chunk))
    except (Failure, Broken) as error:
        message = error.message if isinstance(error, Failure) else f"The model's replica {error}."
        await caller.write(_event({"error": {"message": message, "type": "server_error"}}), is_last=True)
    else:
        await caller.write(b"data: [DONE]\n\n", is_last=True)


async def _chunks(connection: Connection, chat: Chat, stops: list[str]) -> AsyncIterator[dict[str, Any]]:
    held, role, details = "", {"role": "assistant"}, None
    async for event in _events(connection):
        held += "" if event.token.special else event.token.text
        details = event.details
        text = _before_stop(held, stops) if details else held[: _start_of_possible_stop(held, stops)]
        delta, role, held = role | {"content": text}, {}, held[len(text) :]
        yield {"choices": [{"index": 0, "delta": delta, "finish_reason": details and details.reason}]}
    if details is None:
        raise Broken("ended its answer early")
    if chat.stream_options.include_usage:
        yield {"choices": [], "usage": details.usage()}


async def _events(connection: Connection) -> AsyncIterator[_Event]:
    rest = b""
    while connection.answer.has_more:
        *lines, rest = (rest + await connection.read()).split(b"\n")
        if len(rest) > MAX_ANSWER_BYTES:
            raise Failure(502, _NOT_A_GENERATION)
        for data in (line.removeprefix(b"data:") for line in lines if line.startswith(b"data:")):
            try:
                event = _Event.model_validate_json(data)
            except ValidationError:
                raise Failure(422 if b'"validation"' in data else 502, _error_in(data)) from None
            yield event


async def _read_all(connection: Connection) -> bytes:
    content = bytearray()
    while connection.answer.has_more:
        content += await connection.read()
        if len(content) > MAX_ANSWER_BYTES:
            raise Failure(502, f"The model's answer is over {MAX_ANSWER_BYTES // 2**20} MiB.")
    return bytes(content)


def _error_in(content: bytes) -> str:
    try:
        return f"The model says: {from_json(content)['error']}"
    except (ValueError, LookupError, TypeError):
        return _NOT_A_GENERATION


def _before_stop(text: str, stops: list[str]) -> str:
    """TGI includes the stop sequence in its text, and OpenAI does not."""
    return text[: min((text.index(stop) for stop in stops if stop in text), default=len(text))]


def _start_of_possible_stop(text: str, stops: list[str]) -> int:
    starts = (
        at for at in range(len(text)) if any(stop.startswith(text[at : at + len(stop)]) for stop in stops)
    )
    return next(starts, len(text))


def _event(content: dict[str, Any]) -> bytes:
    return b"data: %b\n\n" % to_json(content)
