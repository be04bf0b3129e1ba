"""Whatever comes from a host is a message, or a `ProtocolError`."""

import json
import zlib
from contextlib import suppress
from itertools import pairwise
from typing import get_args
from uuid import UUID

from hypothesis import given
from hypothesis import strategies as st

from fleets.agent.protocol import FrameDecoder, FromAgent, ProtocolError, encode_frame
from fleets.link.reports import read_report
from tests.runs.specs.samples import list_places, replace_at
from tests.support.estate import facts
from tests.support.fuzzing import fuzzed

ID = str(UUID(int=1))
PAYLOAD = zlib.compress(b"loss 0.1")
HOST = facts(gpus=1, problems=["It is hot."], user="ada").model_dump(mode="json")
USAGE = {"cpu_percent": 1, "memory_bytes": 2, "working_set_bytes": 3}
REPORTS = [
    {"type": "hello", "epoch": 1, "host": HOST},
    {"type": "changed", "host": HOST},
    {"type": "pulling", "id": ID},
    {"type": "fetch", "hash": "0" * 64, "offset": 0},
    {"type": "started", "id": ID, "ports": {"80": 8000}, "door": f"/proc/1/fd/2/{ID}/door"},
    {"type": "output", "id": ID, "offset": 0, "size": 8},
    {"type": "ended", "id": ID, "ending": "exited", "started": True, "exit_status": 0, "message": ""},
    {"type": "samples", "samples": [{"id": ID, "gpus": [{"busy_percent": 1, "memory_bytes": 2}], **USAGE}]},
    *({"type": kind} for kind in ("pong", "superseded", "retired")),
]
VISITS = [
    {"type": "enter", "argv": ["sh", "-c", "echo \udce9"], "terminal": {"rows": 24, "columns": 80}},
    {"type": "connect", "port": 80},
    {"type": "stdout"},
    {"type": "refused", "message": "No."},
    {"type": "exited", "status": 3},
]
TARGETS = [(message, place) for message in REPORTS for place in list_places(message)]
AWKWARD = [None, True, -1, 2**63, 1.5, float("nan"), "", "\0", "\ud800", "::1%\0", "x" * 3000, [[]], {"": {}}]
JUNK = st.recursive(
    st.sampled_from(AWKWARD) | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=3,
)
FRAMES = st.lists(st.tuples(st.sampled_from(REPORTS + VISITS), st.binary(max_size=9)), min_size=1, max_size=3)
PLACE = st.integers(0, 2000)


def check_storable(value):
    """As PostgreSQL's columns take it."""
    if isinstance(value, dict | list | tuple):
        for part in [*value, *value.values()] if isinstance(value, dict) else value:
            check_storable(part)
    elif isinstance(value, int):
        assert -(2**63) <= value < 2**63
    elif not isinstance(value, bytes):
        assert b"\0" not in str(value).encode()


def check_report(message, payload):
    with suppress(ProtocolError):
        (frame,) = FrameDecoder().feed(encode_frame(message, payload))
        check_storable(read_report(*frame).model_dump())


def decode(stream, cuts):
    """The frames as text, since NaN is not equal to itself, or None if the stream is refused."""
    decoder = FrameDecoder()
    with suppress(ProtocolError):
        pieces = [stream[start:end] for start, end in pairwise([0, *sorted(cuts), None])]
        return [
            (json.dumps(message), payload) for piece in pieces for message, payload in decoder.feed(piece)
        ]


def test_each_report_is_read_whole():
    read = [read_report(message, PAYLOAD) for message in REPORTS]
    assert [type(report).__name__ for report in read] == [kind.__name__ for kind in get_args(FromAgent)]
    for message, report in zip(REPORTS, read, strict=True):
        assert {"type": message["type"]} | report.model_dump(mode="json", exclude={"payload"}) == message


def test_every_field_of_every_report_takes_every_awkward_value():
    for message, place in TARGETS:
        for junk in AWKWARD:
            check_report(replace_at(message, place, junk), PAYLOAD)


@fuzzed(60)
@given(st.integers(0, len(TARGETS) - 1), JUNK)
def test_junk_in_a_report_is_refused_or_can_be_stored(index, junk):
    check_report(replace_at(*TARGETS[index], junk), PAYLOAD)


@fuzzed(40)
@given(st.binary(min_size=1, max_size=20), st.integers(-1, 1), PLACE, st.binary(max_size=2))
def test_output_that_is_accepted_has_its_size(data, error, place, noise):
    payload = zlib.compress(data)
    start = place % (len(payload) + 1)
    payload = payload[:start] + noise + payload[start + len(noise) :]
    message = {"type": "output", "id": ID, "offset": 0, "size": len(data) + error}
    try:
        report = read_report(message, payload)
    except ProtocolError:
        assert error or noise
    else:
        assert (report.data, report.size) == (data, len(data))


@fuzzed(60)
@given(FRAMES, st.lists(PLACE, max_size=4), PLACE, st.integers(0, 3), st.binary(max_size=3))
def test_a_stream_gives_the_same_wherever_it_is_cut_even_if_it_is_damaged(frames, cuts, place, length, noise):
    stream = b"".join(encode_frame(*frame) for frame in frames)
    cuts, start = [cut % len(stream) for cut in cuts], place % len(stream)
    assert decode(stream, cuts) == [(json.dumps(message), payload) for message, payload in frames]

    damaged = stream[:start] + noise + stream[start + length :]
    assert decode(damaged, cuts) == decode(damaged, [])
