"""Shorthand means what was written. Damaged, it is refused in words, or is a value that survives storage."""

import json
from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError, create_model

from backends.resources import CpuSpec, DiskSpec, GpuSpec, MemoryRange
from dstackd.core.specs.base import Spec
from dstackd.core.specs.durations import DurationOrOff, IdleDuration
from dstackd.core.specs.env import Env
from dstackd.core.specs.problems import describe_problems
from fleets.specs.mounts import Mount
from fleets.specs.sizes import FleetNodes
from runs.specs.base import PortMapping
from runs.specs.code import FileMapping, RepoMapping
from tests.support.fuzzing import fuzzed

# Each of these draws a text, and the fields that it stands for.


def words(alphabet):
    return st.text(alphabet, min_size=1, max_size=6)


COUNT = st.integers(0, 1000).map(lambda count: (str(count), count))
SIZE = st.builds(
    lambda amount, unit: (f"{amount}{unit[0]}", amount * unit[1]),
    st.integers(0, 4000).map(lambda quarters: quarters / 4) | st.integers(0, 1000),
    st.sampled_from([("GB", 1), (" gb", 1), ("MB", 1 / 1024), ("Tb", 1024)]),
)
PATH = st.lists(words("ab_ é~"), min_size=1, max_size=3).map(lambda parts: "/" + "/".join(parts))
PORT = st.integers(1, 65535)


@st.composite
def ranges(draw, amounts):
    (low, least), (high, most) = sorted([draw(amounts), draw(amounts)], key=lambda amount: amount[1])
    forms = [(low, least, least), (f"{low}..{high}", least, most), (f"{low}..", least, None)]
    text, *ends = draw(st.sampled_from([*forms, (f"..{high}", None, most)]))
    return text, dict(zip(("min", "max"), ends, strict=True))


@st.composite
def in_any_order(draw, **parts):
    names = draw(st.lists(st.sampled_from(list(parts)), min_size=1, unique=True))
    drawn = {name: draw(parts[name]) for name in names}
    return ":".join(text for text, _ in drawn.values()), {name: value for name, (_, value) in drawn.items()}


def in_any_case(*choices):
    return st.sampled_from([(text, choice) for choice in choices for text in (choice, choice.upper())])


GPU_NAMES = st.lists(st.sampled_from(["H100", "a10g", "RTX4090", "v5p-8", "MI300X"]), min_size=1, max_size=3)
SECONDS_IN = {"": 1, "s": 1, "m": 60, " h": 3600, "d": 86400, "w": 604800}
DURATION = st.builds(
    lambda amount, unit: (f"{amount}{unit}", amount * SECONDS_IN[unit]),
    st.integers(0, 5000),
    st.sampled_from(list(SECONDS_IN)),
)
FORMS = {
    "memory": (MemoryRange, ranges(SIZE)),
    "disk": (DiskSpec, ranges(SIZE).map(lambda size: (size[0], {"size": size[1]}))),
    "cpu": (CpuSpec, in_any_order(arch=in_any_case("arm", "x86"), count=ranges(COUNT))),
    "gpu": (
        GpuSpec,
        in_any_order(
            vendor=in_any_case("nvidia", "amd", "google"),
            name=GPU_NAMES.map(lambda names: (",".join(names), names)),
            memory=ranges(SIZE),
            count=ranges(COUNT),
        ),
    ),
    "nodes": (FleetNodes, ranges(COUNT).map(lambda it: (it[0], it[1] | {"min": it[1]["min"] or 0}))),
    "duration": (DurationOrOff, DURATION | st.just(("off", "off"))),
    "idle duration": (IdleDuration, DURATION | st.just(("off", -1))),
    "port": (
        PortMapping,
        st.builds(
            lambda local, port: (f"{local or '*'}:{port}", {"local_port": local, "container_port": port}),
            st.none() | PORT,
            PORT,
        ),
    ),
    "volume": (
        Mount,
        st.builds(lambda name, path: (f"{name}:{path}", {"name": name, "path": path}), words("ab-1"), PATH)
        | st.builds(lambda on, path: (f"{on}:{path}", {"instance_path": on, "path": path}), PATH, PATH),
    ),
    "file": (
        FileMapping,
        st.builds(
            lambda local, path: (f"{local}:{path}", {"local_path": local, "path": path}),
            PATH | PATH.map("C:{}".format),
            PATH,
        ),
    ),
    "repo": (
        RepoMapping,
        st.builds(
            lambda url, path: (f"{url}:{path}", {"url": url, "path": path}),
            st.builds(str.__add__, st.sampled_from(["https://git.test", "git@git.test:team"]), PATH),
            PATH,
        ),
    ),
    "env": (
        Env,
        st.builds(lambda name, value: (f"{name}={value}", {name: value}), words("Az_"), st.text(max_size=8)),
    ),
}
NOISE = st.text(max_size=2) | st.sampled_from(
    [*":,./=*-+_ \n@~", "..", "//", "GB", "e9", "e-9", "e999", "nan", "inf", "²", "٣", "tpu-", "9" * 5000]
)
EDITS = st.lists(st.tuples(st.integers(0, 24), st.integers(0, 3), NOISE), min_size=1, max_size=3)


@cache
def spec_with(kind):
    return create_model("Holder", __base__=Spec, field=(kind, ...))


def read(kind, text):
    """As it is stored."""
    spec = spec_with(kind)(field=[text] if kind is Env else text)
    stored = json.loads(json.dumps(spec.model_dump(mode="json"), allow_nan=False))
    assert spec.model_validate(stored) == spec
    return stored["field"]


@pytest.mark.parametrize(("kind", "forms"), FORMS.values(), ids=FORMS)
@fuzzed(20)
@given(data=st.data(), edits=EDITS)
def test_shorthand_is_read_as_written_and_damage_is_refused_or_round_trips(kind, forms, data, edits):
    text, meant = data.draw(forms)
    stored = read(kind, text)
    assert ({field: stored[field] for field in meant} if isinstance(meant, dict) else stored) == meant

    for place, length, noise in edits:
        start = place % (len(text) + 1)
        text = text[:start] + noise + text[start + length :]
        try:
            read(kind, text)
        except ValidationError as error:
            for problem in describe_problems(error):  # Python's own messages start in lower case.
                assert problem["msg"][0].isupper()
