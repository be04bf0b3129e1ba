"""Untrusted JSON and YAML, read into plain values that the database can store."""

import codecs
import json
import math
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import yaml
from pydantic_core import from_json
from yaml.constructor import SafeConstructor

from dstackd.core.errors import MalformedDocument

MAX_DEPTH = 50
MAX_INTEGER_BITS = 64
# Both count an alias as everything that it stands for.
MAX_YAML_NODES = 100_000
MAX_YAML_CHARACTERS = 16_000_000

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_ENCODINGS = {
    codecs.BOM_UTF32_LE: "UTF-32",
    codecs.BOM_UTF32_BE: "UTF-32",
    codecs.BOM_UTF16_LE: "UTF-16",
    codecs.BOM_UTF16_BE: "UTF-16",
    codecs.BOM_UTF8: "UTF-8",
}
_BYTE_ORDER_MARKS = tuple(_ENCODINGS)
_UNSTORABLE_CHARACTER = re.compile(r"[\x00\ud800-\udfff]")
_TOO_DEEP = f"values are nested more than {MAX_DEPTH} levels deep"
_TOO_LARGE = f"the integer does not fit in {MAX_INTEGER_BITS} bits; put it in quotes if it is text"

# With every digit turned into 0, a search for a substring finds the numbers that may be out of range.
_NUMBER_SHAPES = bytes.maketrans(b"123456789E", b"000000000e")
_SUSPECT_SHAPES = (b"\\u0000", b"NaN", b"Infinity", b"0e000", b"0e+000", b"0" * 19)

# libyaml is ten times faster, and every wheel of PyYAML has it.
_YAML_PARSER = yaml.CSafeLoader if yaml.__with_libyaml__ else yaml.SafeLoader
_TAG_PREFIX = "tag:yaml.org,2002:"
_PLAIN_KINDS = ("null", "bool", "int", "float", "str", "timestamp", "seq", "map", "merge")
_PLAIN_TAGS = {None, "!", *(_TAG_PREFIX + kind for kind in _PLAIN_KINDS)}
_LONGEST_INTEGER = 2 * MAX_INTEGER_BITS  # In binary, with an underscore after each digit.
# What pasting and editors leave in a file, and the parser's messages do not name.
_YAML_SLIPS = {
    r"^ *\t": "indent with spaces, not tabs",
    r"\xa0": "replace non-breaking spaces with plain ones",
    r"^```": "remove the Markdown fence",
}


def load_json(data: bytes) -> Any:
    """Return the value of a JSON text, or raise `MalformedDocument`."""
    if data.startswith(_BYTE_ORDER_MARKS):
        data = _decode(data).encode()
    try:
        value = from_json(data)
    except ValueError as error:
        raise _explain_json_error(data, str(error)) from None
    if _may_break_a_limit(data):
        _check_value(value)
    return value


def load_yaml(data: bytes) -> Any:
    """Return the value of a text with one YAML document (None if empty), or raise `MalformedDocument`."""
    text = _decode(data)
    try:
        _check_yaml_structure(text)
        root = yaml.compose(text, Loader=_YAML_PARSER)
        value = None if root is None else _Constructor().construct_document(root)
    except yaml.MarkedYAMLError as error:
        raise _explain_yaml_error(text, error.problem_mark, error.problem) from None
    _check_value(value)
    return value


def _decode(data: bytes) -> str:
    encoding = next((name for mark, name in _ENCODINGS.items() if data.startswith(mark)), "UTF-8")
    try:
        text = data.decode(encoding).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        before = data[: error.start].decode(encoding, errors="replace")
        raise MalformedDocument(
            f"The text is not valid {encoding} at {_position_after(before)}. Save it as UTF-8."
        ) from None
    if "\x00" in text:
        position = _position_after(text.partition("\x00")[0])
        raise MalformedDocument(f"The text has a NUL character at {position}. Save it as UTF-8.")
    return text


def _position_after(text: str) -> str:
    line, column = text.count("\n") + 1, len(text) - text.rfind("\n")
    return f"line {line}, column {column}"


def _may_break_a_limit(data: bytes) -> bool:
    """Tell from the bytes alone, which is several times faster than visiting each value."""
    if data.count(b"[") + data.count(b"{") > MAX_DEPTH:
        return True
    shapes = data.translate(_NUMBER_SHAPES)
    return any(suspect in shapes for suspect in _SUSPECT_SHAPES)


def _explain_json_error(data: bytes, cause: str) -> MalformedDocument:
    text = _decode(data)
    if "hex escape" in cause:
        # A lone surrogate. The standard parser lets it through, so that the refusal can name its path.
        with suppress(ValueError, RecursionError):
            _check_value(json.loads(text))
    return MalformedDocument(f"Invalid JSON: {cause.replace('recursion limit exceeded', _TOO_DEEP)}.")


def _explain_yaml_error(text: str, mark: Any, cause: str | None) -> MalformedDocument:
    # The parser may notice a slip only on the line after it.
    nearby = "\n".join(text.splitlines()[max(mark.line - 1, 0) : mark.line + 1])
    hints = [hint for slip, hint in _YAML_SLIPS.items() if re.search(slip, nearby, re.MULTILINE)]
    return _yaml_refusal(mark, "; ".join([str(cause), *hints]))


def _check_value(value: Any, path: tuple[Any, ...] = ()) -> None:
    if isinstance(value, dict | list):
        if len(path) >= MAX_DEPTH:
            raise _value_refusal(path, _TOO_DEEP)
        if isinstance(value, dict) and (flaw := next(filter(None, map(_find_flaw, value)), None)):
            raise _value_refusal(path, f"in a key, {flaw}")
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            _check_value(item, (*path, key))
    elif flaw := _find_flaw(value):
        raise _value_refusal(path, flaw)


def _find_flaw(scalar: Any) -> str | None:
    if isinstance(scalar, str):
        if found := _UNSTORABLE_CHARACTER.search(scalar):
            return f"{'a NUL character' if found[0] == chr(0) else 'a lone surrogate'} cannot be stored"
    elif isinstance(scalar, float):
        if not math.isfinite(scalar):
            return "the number is not finite"
    elif isinstance(scalar, int) and scalar.bit_length() >= MAX_INTEGER_BITS:
        return _TOO_LARGE
    return None


def _value_refusal(path: tuple[Any, ...], cause: str) -> MalformedDocument:
    # `repr` keeps a key with a line break on one line.
    place = repr(".".join(map(str, path))[:200]) if path else "the top level"
    return MalformedDocument(f"Invalid value at {place}: {cause}.")


def _yaml_refusal(mark: Any, cause: str | None) -> MalformedDocument:
    return MalformedDocument(f"Invalid YAML at line {mark.line + 1}, column {mark.column + 1}: {cause}.")


@dataclass
class _Extent:
    """How large a YAML node would be with its aliases written out."""

    nodes: int = 1
    characters: int = 0
    depth: int = 0
    anchor: str | None = None

    def include(self, child: "_Extent") -> None:
        self.nodes += child.nodes
        self.characters += child.characters
        self.depth = max(self.depth, child.depth + 1)


def _check_yaml_structure(text: str) -> None:
    """Measure the document from the parser's events, before anything recurses into it or expands it."""
    if control := yaml.reader.Reader.NON_PRINTABLE.search(text):
        position = _position_after(text[: control.start()])
        raise MalformedDocument(f"Invalid YAML at {position}: control characters are not allowed.")
    stream = _Extent(nodes=0)
    enclosing = [stream]
    anchored: dict[str | None, _Extent] = {}
    for event in yaml.parse(text, Loader=_YAML_PARSER):
        if getattr(event, "tag", None) not in _PLAIN_TAGS:
            raise _yaml_refusal(event.start_mark, "tags are not supported; quote text that starts with `!`")
        if isinstance(event, yaml.DocumentStartEvent) and stream.nodes:
            raise _yaml_refusal(event.start_mark, "a second document starts; keep one in each file")
        if isinstance(event, yaml.CollectionStartEvent):
            if len(enclosing) > MAX_DEPTH:
                raise _yaml_refusal(event.start_mark, _TOO_DEEP)
            enclosing.append(_Extent(depth=1, anchor=event.anchor))
        elif finished := _finish_node(event, enclosing, anchored):
            if finished.anchor:
                anchored[finished.anchor] = finished
            enclosing[-1].include(finished)
            if excess := _find_excess(enclosing, finished):
                raise _yaml_refusal(event.start_mark, excess)


def _finish_node(
    event: yaml.Event, enclosing: list[_Extent], anchored: dict[str | None, _Extent]
) -> _Extent | None:
    if isinstance(event, yaml.ScalarEvent):
        return _Extent(characters=len(event.value), anchor=event.anchor)
    if isinstance(event, yaml.CollectionEndEvent):
        return enclosing.pop()
    if not isinstance(event, yaml.AliasEvent):
        return None
    if event.anchor in anchored:
        return anchored[event.anchor]
    if any(extent.anchor == event.anchor for extent in enclosing):
        raise _yaml_refusal(event.start_mark, "an alias refers to a value that contains it")
    raise _yaml_refusal(event.start_mark, "an alias has no anchor; quote text that starts with `*`")


def _find_excess(enclosing: list[_Extent], latest: _Extent) -> str | None:
    if len(enclosing) - 1 + latest.depth > MAX_DEPTH:
        return _TOO_DEEP
    if sum(extent.nodes for extent in enclosing) > MAX_YAML_NODES:
        return f"the document has more than {MAX_YAML_NODES:,} values, with its aliases expanded"
    if enclosing[-1].characters > MAX_YAML_CHARACTERS:
        return f"the document has more than {MAX_YAML_CHARACTERS:,} characters, with its aliases expanded"
    return None


class _Constructor(SafeConstructor):
    """Gives a position to the errors that PyYAML lets escape from its conversions, and drops their text."""

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        kind = node.tag.removeprefix(_TAG_PREFIX)
        # Converting a long integer takes quadratic time, so it cannot wait for the check of values.
        if kind == "int" and len(node.value) > _LONGEST_INTEGER:
            raise _yaml_refusal(node.start_mark, _TOO_LARGE)
        try:
            return super().construct_object(node, deep)
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
            cause = f"the value is not a valid {kind}; put it in quotes if it is text"
            raise _yaml_refusal(node.start_mark, cause) from None
