"""A program that was written against the recorded API keeps working."""

import json

import pytest

from tests.api.breaks import find_breaks
from tests.api.record import RECORD, contract, served_description, update_record

TEXT, INTEGER, NUMBER, NULL = ({"type": name} for name in ("string", "integer", "number", "null"))


def test_the_served_api_breaks_nothing_that_is_recorded():
    breaks = find_breaks(json.loads(RECORD.read_text()), contract(served_description()))

    assert not breaks, "\n  ".join(["These changes would break programs:", *breaks])


def test_a_break_deep_inside_the_recorded_api_is_named_once():
    recorded, changed = (json.loads(RECORD.read_text()) for _ in range(2))
    schemas = changed["components"]["schemas"]
    del schemas["TaskConfiguration-Input"]["properties"]["nodes"]
    del schemas["TaskConfiguration-Output"]["properties"]["commands"]
    schemas["SubmissionReply"]["required"].remove("exit_status")

    assert find_breaks(recorded, changed) == [
        "SubmissionReply.exit_status: may now be left out",
        "TaskConfiguration-Input.nodes: gone from requests",
        "TaskConfiguration-Output.commands: gone from replies",
    ]


def fields(*required, **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def either(*forms):
    return {"anyOf": list(forms)}


def among(*values):
    return TEXT | {"enum": list(values)}


def list_of(item):
    return {"type": "array", "items": item}


def map_of(value):
    return {"type": "object", "additionalProperties": value}


def pair_of(*items):
    return {"type": "array", "prefixItems": list(items)}


def kind(name, **properties):
    return fields("type", type={"const": name}, **properties)


def named(name):
    return {"$ref": f"#/components/schemas/{name}"}


def as_json(schema):
    return {"content": {"application/json": {"schema": schema}}}


def query(name, schema=TEXT, *, required=False):
    return [{"name": name, "in": "query", "required": required, "schema": schema}]


def described(*, path="/go", method="post", failure=TEXT, schemas=None, **operation):
    """An API of one route."""
    return {
        "openapi": "3.1.0",
        "info": {"title": "small"},
        "security": [{"token": []}],
        "paths": {path: {method: {"operationId": "go", "responses": {"200": {}}} | operation}},
        "components": {
            "securitySchemes": {},
            "responses": {"Refused": as_json(failure)},
            "schemas": schemas or {},
        },
    }


def taking(schema):
    return described(requestBody=as_json(named("Body")), schemas={"Body": schema})


def giving(schema):
    return described(responses={"200": as_json(named("Reply"))}, schemas={"Reply": schema})


def breaks_between(old, new):
    return find_breaks(contract(old), contract(new))


ROUTES = {
    "moved": ({}, {"path": "/went"}, "POST /go: the route is gone"),
    "another method": ({}, {"method": "get"}, "POST /go: the route is gone"),
    "another id": ({}, {"operationId": "went"}, "POST /go: its operationId is no longer go"),
    "closed": ({"security": []}, {}, "POST /go: now needs a token"),
    "a token is no longer a choice": ({"security": [{"token": []}, {}]}, {}, "POST /go: now needs a token"),
    "opened": ({}, {"security": []}, None),
    "a parameter is removed": ({"parameters": query("a")}, {}, "POST /go query.a: gone from requests"),
    "a parameter is narrowed": (
        {"parameters": query("a", NUMBER)},
        {"parameters": query("a", INTEGER)},
        "POST /go query.a: no longer takes number",
    ),
    "a new parameter": ({}, {"parameters": query("a")}, None),
    "a new required parameter": (
        {},
        {"parameters": query("a", required=True)},
        "POST /go query.a: now required",
    ),
    "a new body": ({}, {"requestBody": as_json(TEXT)}, None),
    "a new required body": ({}, {"requestBody": {"required": True}}, "POST /go: now needs a body"),
    "the body is removed": ({"requestBody": as_json(TEXT)}, {}, "POST /go body: application/json is gone"),
    "another status": ({}, {"responses": {"201": {}}}, "POST /go: no longer answers 200"),
    "failures are retyped": ({}, {"failure": INTEGER}, "Any route Refused: may now be integer"),
    "other words": ({"summary": "Go"}, {"summary": "Run"}, None),
    "a schema is renamed": (
        {"requestBody": as_json(named("A")), "schemas": {"A": fields(a=TEXT)}},
        {"requestBody": as_json(named("B")), "schemas": {"B": fields(a=TEXT)}},
        None,
    ),
}

REQUESTS = {
    "a field is removed": (fields(a=TEXT), fields(), "Body.a: gone from requests"),
    "a field named like prose is removed": (fields(title=TEXT), fields(), "Body.title: gone from requests"),
    "a new field": (fields(), fields(a=TEXT), None),
    "a new required field": (fields(), fields("a", a=TEXT), "Body.a: now required"),
    "a field is made required": (fields(a=TEXT), fields("a", a=TEXT), "Body.a: now required"),
    "a field is made optional": (fields("a", a=TEXT), fields(a=TEXT), None),
    "retyped": (TEXT, INTEGER, "POST /go body: no longer takes string"),
    "fractions are refused": (NUMBER, INTEGER, "POST /go body: no longer takes number"),
    "fractions are taken": (INTEGER, NUMBER, None),
    "null is refused": (either(TEXT, NULL), TEXT, "POST /go body: no longer takes null"),
    "a new shorthand": (fields(), either(TEXT, fields()), None),
    "a value is removed": (among("a", "b"), among("a"), 'Body: the value "b" is gone from requests'),
    "a new value": ({"const": "a"}, among("a", "b"), None),
    "only some values": (TEXT, among("a"), 'Body: narrowed by enum ["a"]'),
    "a lower limit": (TEXT | {"maxLength": 9}, TEXT | {"maxLength": 8}, "Body: narrowed by maxLength 8"),
    "a higher limit": (TEXT | {"maxLength": 8}, TEXT | {"maxLength": 9}, None),
    "a new minimum": (NUMBER, NUMBER | {"minimum": 0}, "Body: narrowed by minimum 0"),
    "a new pattern": (TEXT, TEXT | {"pattern": "^a"}, 'Body: narrowed by pattern "^a"'),
    "a pattern is dropped": (TEXT | {"pattern": "^a"}, TEXT, None),
    "another default": (
        fields(a=INTEGER | {"default": 0}),
        fields(a=INTEGER | {"default": 1}),
        "Body.a: its default is no longer 0",
    ),
    "in a list": (list_of(NUMBER), list_of(TEXT), "Body[]: no longer takes number"),
    "in a map": (map_of(NUMBER), map_of(TEXT), "Body.*: no longer takes number"),
    "in a pair": (pair_of(TEXT, NUMBER), pair_of(TEXT, TEXT), "Body[1]: no longer takes number"),
    "other fields are refused": (map_of(True), map_of(False), "Body.*: no longer takes anything"),
    "a kind is removed": (
        either(kind("a"), kind("b")),
        kind("a"),
        'Body.type: the value "b" is gone from requests',
    ),
    "a new kind": (kind("a"), {"oneOf": [kind("b", b=TEXT), kind("a")]}, None),
    "required of every kind": (
        either(kind("a"), kind("b")),
        either(kind("a"), kind("b")) | {"required": ["a"]},
        "Body.a: now required",
    ),
    "in a schema that holds itself": (
        fields(a=TEXT, inner=named("Body")),
        fields(inner=named("Body")),
        "Body.a: gone from requests",
    ),
}

REPLIES = {
    "a field is removed": (fields("a", a=TEXT), fields(), "Reply.a: gone from replies"),
    "an optional field is removed": (fields(a=TEXT), fields(), "Reply.a: gone from replies"),
    "a new field": (fields(), fields("a", a=TEXT), None),
    "a field is made optional": (fields("a", a=TEXT), fields(a=TEXT), "Reply.a: may now be left out"),
    "a field always comes": (fields(a=TEXT), fields("a", a=TEXT), None),
    "retyped": (TEXT, INTEGER, "POST /go 200: may now be integer"),
    "untyped": (TEXT, {}, "POST /go 200: may now be anything"),
    "typed": ({}, TEXT, None),
    "fractions": (INTEGER, NUMBER, "POST /go 200: may now be number"),
    "no more fractions": (NUMBER, INTEGER, None),
    "made nullable": (TEXT, either(TEXT, NULL), "POST /go 200: may now be null"),
    "never null": (either(TEXT, NULL), TEXT, None),
    "always null": (either(TEXT, NULL), NULL, "POST /go 200: is never string any more"),
    "another format": (TEXT | {"format": "uuid"}, TEXT, "Reply: no longer a uuid"),
    "a value is renamed": (among("a", "b"), among("a", "c"), 'Reply: the value "b" is gone from replies'),
    "a new value": (among("a"), among("a", "b"), None),
    "in a list": (list_of(fields(a=TEXT)), list_of(fields()), "Reply[].a: gone from replies"),
    "in a map": (map_of(TEXT), map_of(NUMBER), "Reply.*: may now be number"),
    "a second shape": (fields(a=TEXT), either(fields(a=TEXT), fields()), "Reply.a: gone from replies"),
    "a third kind": (either(kind("a"), kind("b")), either(kind("c"), kind("b"), kind("a")), None),
    "in one of two kinds": (
        either(kind("a", a=TEXT), kind("b", a=TEXT)),
        either(kind("a"), kind("b", a=TEXT)),
        "Reply.a: gone from replies",
    ),
}


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        pytest.param(describe(old), describe(new), expected, id=f"{subject}: {name}")
        for subject, describe, table in (
            ("route", lambda parts: described(**parts), ROUTES),
            ("request", taking, REQUESTS),
            ("reply", giving, REPLIES),
        )
        for name, (old, new, expected) in table.items()
    ],
)
def test_a_break_is_named_and_an_addition_passes(old, new, expected):
    assert breaks_between(old, new) == ([expected] if expected else [])
    assert breaks_between(old, old) == breaks_between(new, new) == []


def test_the_record_takes_an_addition_and_then_refuses_its_removal(tmp_path):
    record, first = tmp_path / "openapi.json", described()
    record.write_text(json.dumps(contract(first)))
    second = first | {"paths": first["paths"] | described(path="/stop")["paths"]}

    assert update_record(record, second) == []
    assert update_record(record, first) == ["POST /stop: the route is gone"]
    assert json.loads(record.read_text()) == contract(second)
