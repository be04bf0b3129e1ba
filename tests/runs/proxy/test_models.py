"""The OpenAI-compatible routes, through the `openai` package."""

import base64
import json

import pytest

from dstackd.core.errors import Refused
from runs.proxy.admission import check_model
from runs.specs.chat_models import OpenAiModel, TgiModel
from tests.runs.proxy.marks import shares_server
from tests.support.proxied import Proxied, fetch

pytestmark = shares_server

HI = [{"role": "user", "content": "hi"}]
TEMPLATE = """{% for message in messages %}
    {% if message.content == 'spin' %}{{ 9 ** (10**8 + loop.index) }}
    {% elif message.content == 'swell' %}{{ message.content * 10**9 }}
    {% elif message.content == 'escape' %}{{ cycler.__init__.__globals__ }}
    {% elif message.role == 'system' %}{{ raise_exception('No system messages.') }}
    {% endif %}
<{{ message['role'] }}>{{ message.content }}{{ eos_token }}{% endfor %}"""


@pytest.fixture(scope="module")
def openai():
    import openai  # It is slow to load, and other processes only collect these tests.

    return openai


@pytest.fixture(scope="module")
def tgi_service(shared_server):
    model = {"name": "old", "format": "tgi", "chat_template": TEMPLATE, "eos_token": "</s>"}
    limits = [
        {"prefix": "/generate", "rps": 1 / 60, "burst": 30, "key": {"type": "header", "header": "X-Key"}}
    ]
    service = Proxied(shared_server.url, shared_server.api, model=model, auth=False, rate_limits=limits)
    yield service.ready()
    service.end()


@pytest.fixture(scope="module")
def shared_client(openai, shared_server, shared_services, tgi_service):
    base_url = f"{shared_server.url}/proxy/models/main/"
    with openai.OpenAI(base_url=base_url, api_key=shared_server.api.token, max_retries=0) as client:
        yield client


@pytest.fixture
def client(server, shared_client):
    return shared_client


def test_members_see_every_model_and_others_only_the_open_ones(openai, server, client):
    stranger = client.with_options(api_key="wrong")
    assert [(model.id, model.owned_by) for model in client.models.list()] == [
        ("old", "main"),
        ("org/chatty", "main"),
    ]
    assert [model.id for model in stranger.models.list()] == ["old"]
    assert stranger.chat.completions.create(model="old", messages=HI).choices
    for name in ("org/chatty", "unknown"):
        with pytest.raises(openai.PermissionDeniedError, match="The token is unknown"):
            stranger.chat.completions.create(model=name, messages=HI)
    with pytest.raises(openai.NotFoundError) as refusal:
        client.chat.completions.create(model="unknown", messages=HI)
    assert refusal.value.body["message"] == "Project 'main' has no model 'unknown'."

    server.api.post("/api/projects/create", {"project_name": "modelless"})
    assert fetch(server.url, "/proxy/models/modelless/models").status == 401
    assert fetch(server.url, "/proxy/models/modelless/chat/completions", "POST", b"junk").status == 401
    assert server.api.post("/proxy/models/modelless/models", b"", method="GET")["data"] == []


def test_an_openai_model_gets_the_chat_as_it_is(client):
    chat = {"model": "org/chatty", "messages": HI, "logprobs": True}
    answer = client.chat.completions.create(**chat, extra_body={"top_k": 3})
    assert json.loads(answer.choices[0].message.content) == {
        "chat": chat | {"top_k": 3},
        "authorization": None,
    }

    chunks = client.chat.completions.create(**chat, stream=True)
    assert [chunk.choices[0].delta.content for chunk in chunks] == ["Hello", " there", " ST", "OP", " again"]


@pytest.mark.parametrize(
    ("body", "headers", "status", "words"),
    [
        (b"{", {}, 400, "is not JSON"),
        (b"[" * 100_000, {}, 400, "is not JSON"),
        (b'{"model": 1}', {}, 400, "needs `model`"),
        (b"", {"Content-Length": str(2**30)}, 413, "limit of 32 MiB"),
        (b'{"model": "old", "messages": []}', {}, 400, "`messages` is not valid"),
        (b'{"model": "old", "messages": [{"role": "a", "content": "b"}], "tools": [{}]}', {}, 400, "`tools`"),
    ],
    ids=range(6),
)
def test_a_bad_chat_is_explained(server, client, body, headers, status, words):
    refusal = server.api.refused("/proxy/models/main/chat/completions", body, headers=headers, status=status)
    assert words in refusal.message


def test_a_chat_is_translated_for_tgi(client):
    def order(**options):
        answer = client.chat.completions.create(model="old", messages=messages, **options)
        return answer, json.loads(base64.b16decode(answer.choices[0].message.content))

    messages = [*HI, {"role": "assistant", "content": [{"type": "text", "text": "é"}]}]
    always = {"details": True, "decoder_input_details": True}
    answer, sent = order(
        temperature=0, top_p=0.5, max_tokens=7, stop="!", seed=0, tools=[], presence_penalty=0
    )
    assert sent == {
        "inputs": "<user>hi</s><assistant>é</s>",
        "parameters": always | {"do_sample": False, "max_new_tokens": 7, "stop": ["!", "</s>"], "seed": 0},
    }
    assert (answer.model, answer.usage.prompt_tokens, answer.usage.total_tokens) == ("old", 3, 8)

    answer, sent = order(n=2, top_p=1)
    assert sent["parameters"] == always | {
        "do_sample": True,
        "temperature": 1,
        "stop": ["</s>"],
        "best_of": 2,
    }
    assert [(choice.index, choice.finish_reason) for choice in answer.choices] == [(0, "stop"), (1, "length")]


@pytest.mark.parametrize(
    ("options", "text", "reason"),
    [
        ({}, "Hello there STOP again", "stop"),
        ({"stop": " STOP"}, "Hello there", "stop"),
        ({"stop": " STAY"}, "Hello there STOP again", "stop"),
        ({"max_tokens": 2}, "Hello there", "length"),
    ],
)
def test_tgi_streams_whole_text_without_the_stop(client, options, text, reason):
    *chunks, last = client.chat.completions.create(
        model="old", messages=HI, stream=True, stream_options={"include_usage": True}, **options
    )
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == text
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + [reason]
    assert (chunks[0].choices[0].delta.role, last.usage.completion_tokens) == ("assistant", len(chunks))


def test_errors_of_tgi_reach_the_caller(openai, client):
    for stream in (False, True):
        with pytest.raises(openai.UnprocessableEntityError, match="`temperature` must be strictly positive"):
            client.chat.completions.create(model="old", messages=HI, temperature=-1, stream=stream)
    chunks = client.chat.completions.create(
        model="old", messages=[{"role": "user", "content": "overload"}], stream=True
    )
    with pytest.raises(openai.APIError, match="Model is overloaded"):
        list(chunks)


def test_the_limits_of_the_service_hold(openai, client):
    def chat():
        client.chat.completions.create(model="old", messages=HI, extra_headers={"X-Key": "eager"})

    for _ in range(31):
        chat()
    with pytest.raises(openai.RateLimitError):
        chat()


@pytest.mark.parametrize(
    ("message", "words"),
    [
        ({"role": "system", "content": "hi"}, "No system messages."),
        ({"role": "user", "content": "escape"}, "is unsafe"),
        ({"role": "user", "content": "swell"}, "too much time or memory"),
        ({"role": "user", "content": "spin"}, "too much time or memory"),
    ],
)
def test_a_template_is_confined(openai, client, message, words):
    with pytest.raises(openai.BadRequestError, match=words):
        client.chat.completions.create(model="old", messages=[message])
    assert client.chat.completions.create(model="old", messages=HI).choices


def tgi(template, eos_token="</s>"):
    return TgiModel(format="tgi", name="m", chat_template=template, eos_token=eos_token)


REFUSED = {
    "needs `chat_template`": tgi(None),
    "and `eos_token`": tgi("a", None),
    "not valid Jinja, in line 2": tgi("\n{% for %}"),
    "nests too deeply": tgi("{{" + "(" * 5000),
    "over 65,536 characters": tgi("a" * 65537),
    "must be a path": OpenAiModel(format="openai", name="m", prefix="/v1 HTTP/1.1\r\n"),
    "such as /v1": OpenAiModel(format="openai", name="m", prefix="/a" * 5000 + "?"),
}


@pytest.mark.parametrize(("words", "model"), REFUSED.items(), ids=REFUSED.keys())
def test_a_model_that_cannot_be_served_is_refused(words, model):
    with pytest.raises(Refused, match=words):
        check_model(model)
