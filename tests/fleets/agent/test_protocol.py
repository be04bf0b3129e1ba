import struct
from contextlib import suppress
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fleets.agent.protocol import MAX_FRAME_BYTES, FrameDecoder, ProtocolError, Started, encode_frame

quick = settings(max_examples=100, derandomize=True, database=None, deadline=None)
frames = st.lists(
    st.tuples(st.fixed_dictionaries({"type": st.just("started"), "id": st.text()}), st.binary())
)


def frame_with_head(head: bytes) -> bytes:
    return struct.pack(">II", len(head), 0) + head


@quick
@given(frames, st.lists(st.integers(0, 500)))
def test_frames_survive_any_split(sent: list[tuple[Started, bytes]], cuts: list[int]) -> None:
    stream = b"".join(encode_frame(message, payload) for message, payload in sent)
    decoder = FrameDecoder()
    pieces = [stream[start:end] for start, end in pairwise([0, *sorted(cuts), None])]
    assert [frame for piece in pieces for frame in decoder.feed(piece)] == sent


@quick
@given(st.binary() | st.binary().map(frame_with_head))
def test_noise_raises_nothing_but_a_protocol_error(noise: bytes) -> None:
    with suppress(ProtocolError):
        FrameDecoder().feed(noise)


NOT_FRAMES = {
    "a login banner": b"Welcome to Ubuntu\n",
    "too long": struct.pack(">II", 2, MAX_FRAME_BYTES),
    "no type": frame_with_head(b"{}"),
    "no object": frame_with_head(b'["type"]'),
    "endless nesting": frame_with_head(b"[" * 100_000),
}


@pytest.mark.parametrize("stream", NOT_FRAMES.values(), ids=NOT_FRAMES.keys())
def test_what_is_not_a_frame_is_refused(stream: bytes) -> None:
    with pytest.raises(ProtocolError):
        FrameDecoder().feed(stream)
