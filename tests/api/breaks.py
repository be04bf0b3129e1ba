"""What a program that was written against one OpenAPI description would trip over in another.

All that it could send must still be taken, and all that it could read must still come, with its type.
"""

import json
from math import inf

_LOWER_BOUNDS = ("minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties")
_UPPER_BOUNDS = ("maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties")
_UNDERSTOOD = {
    *("name", "type", "enum", "default", "deprecated"),
    *("properties", "required", "additionalProperties", "items", "prefixItems"),
    *_LOWER_BOUNDS,
    *_UPPER_BOUNDS,
}
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}


def find_breaks(old, new):
    """Both are as `record.contract` gives them. A break in a named schema is listed once, under that name."""
    requests, replies = _Requests(old, new), _Replies(old, new)
    found = []
    for path, operations in old["paths"].items():
        for method, operation in operations.items():
            route = f"{method.upper()} {path}"
            if successor := new["paths"].get(path, {}).get(method):
                found += requests.of_operation(route, operation, successor)
                found += replies.of_responses(route, operation["responses"], successor["responses"])
            else:
                found.append(f"{route}: the route is gone")
    found += replies.of_responses("Any route", old["components"]["responses"], new["components"]["responses"])
    return sorted(set(found))


class _Comparison:
    """A schema is taken apart into *forms*, the alternatives that it allows, each of one type."""

    def __init__(self, old, new):
        self.old, self.new = old, new
        self._compared = {}

    def of_content(self, where, old, new):
        for media_type, content in old.get("content", {}).items():
            if successor := new.get("content", {}).get(media_type):
                yield from self.of_schema(where, content["schema"], successor["schema"])
            else:
                yield f"{where}: {media_type} is gone"

    def of_schema(self, where, old, new):
        return list(self.of_forms(where, _forms(old, self.old), _forms(new, self.new)))

    def of_closest(self, where, form, candidates):
        """Against its namesake, or else the candidate that breaks least."""
        namesakes = [each for each in candidates if "name" in form and each.get("name") == form["name"]]
        return min((self.of_pair(where, form, each) for each in namesakes or candidates), key=len)

    def of_pair(self, where, old, new):
        where = old.get("name", where)
        key = json.dumps([where, old, new])
        if key not in self._compared:
            self._compared[key] = []  # A schema may hold itself.
            self._compared[key] = [*self.of_form(where, old, new), *self._of_parts(where, old, new)]
        return self._compared[key]

    def _of_parts(self, where, old, new):
        for name, field in old.get("properties", {}).items():
            if name in new.get("properties", {}):
                yield from self.of_schema(f"{where}.{name}", field, new["properties"][name])
            else:
                yield f"{where}.{name}: gone from {self.SIDE}"
        for keyword, sign in (("items", "[]"), ("additionalProperties", ".*")):
            if keyword in old or keyword in new:
                yield from self.of_schema(where + sign, old.get(keyword, True), new.get(keyword, True))
        for index, pair in enumerate(
            zip(old.get("prefixItems", ()), new.get("prefixItems", ()), strict=False)
        ):
            yield from self.of_schema(f"{where}[{index}]", *pair)
        if "enum" in old and "enum" in new:
            for value in old["enum"]:
                if value not in new["enum"]:
                    yield f"{where}: the value {json.dumps(value)} is gone from {self.SIDE}"


class _Requests(_Comparison):
    SIDE = "requests"

    def of_operation(self, route, old, new):
        if old["operationId"] != new["operationId"]:  # Generated clients name their methods after it.
            yield f"{route}: its operationId is no longer {old['operationId']}"
        if _is_public(old, self.old) and not _is_public(new, self.new):
            yield f"{route}: now needs a token"
        for place in ("path", "query", "header"):
            yield from self.of_schema(f"{route} {place}", _parameters(old, place), _parameters(new, place))
        body, successor = old.get("requestBody", {}), new.get("requestBody", {})
        if successor.get("required") and not body.get("required"):
            yield f"{route}: now needs a body"
        yield from self.of_content(f"{route} body", body, successor)

    def of_forms(self, where, old, new):
        for form in old:
            if candidates := [each for each in new if _is_within(form, each)]:
                yield from self.of_closest(where, form, candidates)
            else:
                yield f"{where}: no longer takes {form['type']}"

    def of_schema(self, where, old, new):
        found = super().of_schema(where, old, new)
        if (
            isinstance(old, dict)
            and isinstance(new, dict)
            and old.get("default") not in (None, new.get("default"))
        ):
            found.append(f"{where}: its default is no longer {json.dumps(old['default'])}")
        return found

    def of_form(self, where, old, new):
        for name in set(new.get("required", ())) - set(old.get("required", ())):
            yield f"{where}.{name}: now required"
        narrowed = [
            *(key for key in _LOWER_BOUNDS if new.get(key, -inf) > old.get(key, -inf)),
            *(key for key in _UPPER_BOUNDS if new.get(key, inf) < old.get(key, inf)),
            *({"enum"} & new.keys() - old.keys()),
            # Such as `pattern`. Nothing tells whether the change is harmless.
            *(key for key in new.keys() - _UNDERSTOOD if new[key] != old.get(key)),
        ]
        for key in narrowed:
            yield f"{where}: narrowed by {key} {json.dumps(new[key])}"


class _Replies(_Comparison):
    SIDE = "replies"

    def of_responses(self, route, old, new):
        for status, response in old.items():
            if status in new:
                yield from self.of_content(f"{route} {status}", response, new[status])
            else:
                yield f"{route}: no longer answers {status}"

    def of_forms(self, where, old, new):
        strangers = [form for form in new if not any(_is_within(form, each) for each in old)]
        yield from (f"{where}: may now be {form['type']}" for form in strangers)
        for form in old:
            candidates = [each for each in new if _is_within(each, form)]
            if not (candidates or strangers or form["type"] == "null"):
                yield f"{where}: is never {form['type']} any more"
            # A reader that has to tell several kinds apart can pass over a new one. Others cannot.
            if candidates and [each["type"] for each in old].count(form["type"]) > 1:
                yield from self.of_closest(where, form, candidates)
            else:
                for candidate in candidates:
                    yield from self.of_pair(where, form, candidate)

    def of_form(self, where, old, new):
        for name in set(old.get("required", ())) - set(new.get("required", ())):
            if name in new.get("properties", {}):
                yield f"{where}.{name}: may now be left out"
        if old.get("format") not in (None, new.get("format")):
            yield f"{where}: no longer a {old['format']}"


def _forms(schema, document):
    if isinstance(schema, bool):
        return _forms({}, document) if schema else []
    own = {key: value for key, value in schema.items() if key not in ("$ref", "anyOf", "oneOf", "const")}
    if "$ref" in schema:
        name = schema["$ref"].rpartition("/")[2]
        forms = _forms(document["components"]["schemas"][name], document)
        return [_merged({"name": name} | own, form) for form in forms]
    if alternatives := schema.get("anyOf") or schema.get("oneOf"):
        return [_merged(own, form) for each in alternatives for form in _forms(each, document)]
    if "const" in schema:
        return [{"type": _TYPES[type(schema["const"])], "enum": [schema["const"]]} | own]
    return [{"type": "anything"} | own]


def _merged(outer, form):
    """What stands beside a reference or a union holds for each of its forms."""
    merged = outer | form
    if form["type"] == "anything":
        merged["type"] = outer.get("type", "anything")
    merged["properties"] = outer.get("properties", {}) | form.get("properties", {})
    merged["required"] = [*outer.get("required", ()), *form.get("required", ())]
    return merged


def _is_within(form, other):
    return other["type"] in (form["type"], "anything") or (form["type"], other["type"]) == (
        "integer",
        "number",
    )


def _is_public(operation, document):
    choices = operation.get("security", document["security"])
    return not choices or {} in choices


def _parameters(operation, place):
    """As the fields of one object."""
    parameters = [each for each in operation.get("parameters", ()) if each["in"] == place]
    return {
        "properties": {each["name"]: each["schema"] for each in parameters},
        "required": [each["name"] for each in parameters if each.get("required")],
    }
