from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from memplane.wire.frames import FrameReader, FrameTooLarge, pack

LIMIT_BYTES = 64
PAYLOADS = st.binary(max_size=LIMIT_BYTES)
CUTS = st.lists(st.integers(0, 400))
# Random bytes alone would nearly always begin with a length that is too large.
LENGTHS = st.integers(0, LIMIT_BYTES + 2).map(lambda length: length.to_bytes(4, "little"))
STREAMS = st.lists(PAYLOADS.map(pack) | LENGTHS | st.binary(max_size=8)).map(b"".join)


@pytest.fixture(scope="module", autouse=True)
def small_limit():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("memplane.wire.frames.MAX_FRAME_BYTES", LIMIT_BYTES)
        yield


def read(stream, cuts=()):
    """The frames, and whether the stream was then refused."""
    reader = FrameReader()
    found = []
    try:
        for start, end in pairwise([0, *sorted(cuts), None]):
            for frame in reader.feed(stream[start:end]):
                found.append(frame)
    except FrameTooLarge:
        return found, True
    return found, False


@given(st.lists(PAYLOADS), CUTS)
def test_any_split_of_a_stream_gives_the_frames_that_were_packed(payloads, cuts):
    assert read(b"".join(map(pack, payloads)), cuts) == (payloads, False)


@given(STREAMS, CUTS)
def test_any_bytes_give_frames_or_frame_too_large_however_they_are_split(stream, cuts):
    found, is_refused = read(stream, cuts)
    assert (found, is_refused) == read(stream)
    consumed = b"".join(map(pack, found))
    assert stream.startswith(consumed)
    rest = stream[len(consumed) :]
    length = int.from_bytes(rest[:4], "little")
    assert is_refused == (len(rest) >= 4 and length > LIMIT_BYTES)
    assert is_refused or len(rest) < 4 + length


def test_both_ends_draw_the_limit_at_the_same_byte():
    assert read(pack(bytes(LIMIT_BYTES))) == ([bytes(LIMIT_BYTES)], False)
    assert read((LIMIT_BYTES + 1).to_bytes(4, "little")) == ([], True)
    with pytest.raises(FrameTooLarge):
        pack(bytes(LIMIT_BYTES + 1))
