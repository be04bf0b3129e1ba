import codecs
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dstackd.core.documents import MAX_DEPTH, MAX_YAML_NODES, load_json, load_yaml
from dstackd.core.errors import MalformedDocument

either_loader = pytest.mark.parametrize("load", [load_json, load_yaml])


def nested(depth):
    return b"[" * depth + b"]" * depth


def doubling(first, template, times):
    lines = [f"a0: &a0 {first}"]
    lines += [f"a{n + 1}: &a{n + 1} " + template.replace("*", f"*a{n}") for n in range(times)]
    return "\n".join(lines).encode()


def refusal(load, data):
    with pytest.raises(MalformedDocument) as caught:
        load(data)
    message = str(caught.value)
    assert "\n" not in message
    assert "hunter2" not in message
    return message


TEXT = '{\r\n  "city": "Zürich"\r\n}\r\n'
SAVED = {
    "UTF-8": TEXT.encode(),
    "UTF-8 with a mark": TEXT.encode("utf-8-sig"),
    "UTF-16, little-endian": codecs.BOM_UTF16_LE + TEXT.encode("utf-16-le"),
    "UTF-16, big-endian": codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
    "UTF-32": TEXT.encode("utf-32"),
}


@either_loader
@pytest.mark.parametrize("data", SAVED.values(), ids=SAVED.keys())
def test_text_is_read_however_it_was_saved(load, data):
    assert load(data) == {"city": "Zürich"}


REFUSED_BY_BOTH = {
    "Latin-1": (TEXT.encode("latin-1"), "not valid UTF-8 at line 2, column 13"),
    "cut-off UTF-16": (TEXT.encode("utf-16")[:-1], "not valid UTF-16"),
    "UTF-16 without a mark": ("{}".encode("utf-16-le"), "NUL character at line 1, column 2"),
    "unclosed text": (b'{"a":\n "hunter2', "line 2"),
    "NUL in a value": (rb'{"env": ["x", "hunter2\u0000"]}', "'env.1': a NUL character"),
    "NUL in a key": (rb'{"env": {"hunter2\u0000": 1}}', "'env': in a key, a NUL character"),
    "a line break in the path": (rb'{"a\nb": "\u0000"}', r"'a\nb'"),
    "an overflowing float": (b'{"price": 1.0E+999}', "'price': the number is not finite"),
    "a large integer": (b'{"n": 9223372036854775808}', "'n': the integer does not fit"),
    "one level too deep": (nested(MAX_DEPTH + 1), "more than 50 levels"),
    "very deep": (nested(500_000), "nest"),
}


@either_loader
@pytest.mark.parametrize(("data", "cause"), REFUSED_BY_BOTH.values(), ids=REFUSED_BY_BOTH.keys())
def test_refusal_names_the_cause(load, data, cause):
    assert cause in refusal(load, data)


REFUSED_JSON = {
    "nothing": (b"", "line 1"),
    "two values": (b"{} {}", "column 4"),
    "NaN": (b'{"a": NaN}', "'a': the number is not finite"),
    "infinity": (b'{"a": -Infinity}', "'a': the number is not finite"),
    "a bare exponent": (b'{"a": 1e400}', "'a': the number is not finite"),
    "a lone high surrogate": (rb'{"a": "hunter2\ud800"}', "'a': a lone surrogate"),
    "a lone low surrogate": (rb'{"a": "\udc00"}', "'a': a lone surrogate"),
    "an endless integer": (b"9" * 1_000_000, "out of range"),
}


@pytest.mark.parametrize(("data", "cause"), REFUSED_JSON.values(), ids=REFUSED_JSON.keys())
def test_json_refusal_names_the_cause(data, cause):
    assert cause in refusal(load_json, data)


REFUSED_YAML = {
    "bad indentation": (b"a: 1\n b: hunter2", "line 2, column 3"),
    "a tab": (b"a:\n\tb: hunter2", "not tabs"),
    "a non-breaking space": ("a:\xa0hunter2\nb: 1".encode(), "non-breaking spaces"),
    "a Markdown fence": (b"```yaml\na: 1\n```", "Markdown fence"),
    "a control character": (b"a: 1\nb: \x1b", "line 2, column 4: control characters"),
    "a lone surrogate": (rb'a: "\ud800"', "invalid Unicode character"),
    "infinity": (b"a: .inf", "'a': the number is not finite"),
    "an endless integer": (b"a: " + b"1:" * 100_000 + b"1", "does not fit"),
    "an overflowing time of day": (b"a: " + b"1:" * 500 + b"1.0", "not a valid float"),
    "a bad date": (b"a: 2025-13-45", "line 1, column 4: the value is not a valid timestamp"),
    "a tag that does not fit": (b"a: !!bool hunter2", "not a valid bool"),
    "a list as a key": (b"[a]: 1", "unhashable key"),
    "a Python tag": (b"a: !!python/name:os.getcwd ''", "tags are not supported"),
    "bytes": (b"a: !!binary AA==", "tags are not supported"),
    "a password that looks like a tag": (b"a: !hunter2", "quote text that starts with `!`"),
    "a password that looks like an alias": (b"a: *hunter2", "quote text that starts with `*`"),
    "two documents": (b"a: 1\n---\nb: 2", "line 2, column 1: a second document"),
    "a recursive alias": (b"a: &a [*a]", "contains it"),
    "a recursive merge": (b"a: &a {<<: *a}", "contains it"),
    "an alias bomb": (doubling("x", "[*, *]", 40), "100,000 values"),
    "a merge bomb": (doubling("{k: v}", "{<<: [*, *]}", 20), "100,000 values"),
    "a bomb of long text": (doubling("x" * 100_000, "[*, *]", 10), "16,000,000 characters"),
    "depth through aliases": (doubling("x", "[*]", MAX_DEPTH), "more than 50 levels"),
    "too many values": (b"- x\n" * MAX_YAML_NODES, "100,000 values"),
}


@pytest.mark.parametrize(("data", "cause"), REFUSED_YAML.values(), ids=REFUSED_YAML.keys())
def test_yaml_refusal_names_the_cause(data, cause):
    assert cause in refusal(load_yaml, data)


@either_loader
def test_values_at_the_limits_are_read(load):
    assert load(nested(MAX_DEPTH))
    assert load(b"9223372036854775807") == 2**63 - 1


def test_json_that_only_looks_suspect_is_read():
    assert load_json(rb'["\\u0000", "NaN", "1e999", "\ud83d\ude00"]') == [r"\u0000", "NaN", "1e999", "😀"]


def test_aliases_and_merges_work():
    assert load_yaml(b"---\na: &a {x: 1}\nb: {<<: *a, y: 2}") == {"a": {"x": 1}, "b": {"x": 1, "y": 2}}


def test_an_empty_yaml_file_is_null():
    assert load_yaml(b"# Nothing yet.\n") is None


PIECES = [
    *"[]{}:,-?\"'\\\n #|>=%.01a",
    "&a ",
    "*a ",
    "<<: ",
    "!!int ",
    "!!map ",
    "!!seq ",
    "!!timestamp ",
    "---",
]


@either_loader
@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(data=st.binary() | st.lists(st.sampled_from(PIECES)).map(lambda pieces: "".join(pieces).encode()))
def test_any_bytes_are_read_or_refused(load, data):
    with suppress(MalformedDocument):
        load(data)
