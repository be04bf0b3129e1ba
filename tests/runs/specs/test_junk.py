"""Whatever is put in any field, the outcome is a refusal or a spec that survives storage."""

import json

from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from dstackd.core.specs.problems import describe_problems
from tests.runs.specs.samples import SAMPLES, dump, list_targets, model_for, normalise, replace_at

# Files as they are written, and as they are dumped, which has every field.
TARGETS = list_targets([*SAMPLES.values(), *map(normalise, SAMPLES.values())])

FRAGMENTS = [
    "..",
    ":",
    "/",
    ",",
    "-",
    "*",
    "=",
    "~",
    "@",
    " ",
    "\n",
    "0",
    "7",
    "²",
    "GB",
    "h",
    "off",
    "nan",
    "tpu-",
]
SCALARS = (
    st.sampled_from([None, True, False, -1, 10**400, 1e308])
    | st.integers()
    | st.floats()
    | st.dates()
    | st.text(max_size=8)
    | st.lists(st.sampled_from(FRAGMENTS), max_size=6).map("".join)
)
KEYS = st.sampled_from(["min", "max", "count", "type", "name", "key", "path", "", 1, None])
JUNK = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=4,
)


def check_outcome(document, place, junk):
    """Return the problems, if there are any."""
    model = model_for(document)
    try:
        spec = model.model_validate(replace_at(document, place, junk))
    except ValidationError as error:
        return json.dumps(describe_problems(error)) + str(error)
    stored = json.loads(json.dumps(dump(spec), allow_nan=False))
    assert model.model_validate(stored) == spec
    return ""


@settings(derandomize=True, deadline=None, database=None, max_examples=1000)
@given(st.integers(0, len(TARGETS) - 1), JUNK)
def test_junk_is_refused_or_round_trips(index, junk):
    check_outcome(*TARGETS[index], junk)


def test_every_field_takes_every_type_of_junk():
    for document, place in TARGETS:
        for junk in (None, True, -1, 10**400, float("nan"), "..:..", [[]], {None: {}}):
            check_outcome(document, place, junk)


def test_problems_never_show_the_value():
    for document, place in TARGETS:
        for junk in ("hunter2 ?", ["hunter2 ?"], {"type": "hunter2 ?"}):
            assert "hunter2" not in check_outcome(document, place, junk), place
