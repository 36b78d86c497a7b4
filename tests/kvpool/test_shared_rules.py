"""The shared tier's format, catalogue and pruning, with no I/O."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError
from stepped_pool import chain, content

from memplane.kvpool.config import SharedConfig
from memplane.kvpool.purge import Purge
from memplane.kvpool.shared.catalogue import Catalogue, end_of
from memplane.kvpool.shared.pruning import newest, survivors
from memplane.kvpool.shared.segment import HEADER_BYTES, Segment, new_name, pack, unpack, unseal
from memplane.kvpool.tiers.copies import Unreadable

words = st.lists(st.integers(0, 1), min_size=1, max_size=6)
pieces = st.lists(st.tuples(words, st.integers(0, 5)), max_size=14)
HEADER_OF_VERSION_1 = (
    "6d656d706c616e6501000000240000000000000070c9d1ee7ef80564b552c78bf2924d95"
    "97a46e616d65a461636d65c0c4106b6b6b6b6b6b6b6b6b6b6b6b6b6b6b6b40a36c6f6707"
)


def keys_of(word):
    keys = []
    for letter in word:
        keys = chain(letter, 1, keys)
    return keys


def segments_of(pieces):
    """They overlap, repeat each other, and leave gaps."""
    cut = [([None, *keys_of(word)], first % len(word)) for word, first in pieces]
    return [Segment(new_name(), "acme", keys[first], b"".join(keys[first + 1 :]), 64, "", 0) for keys, first in cut]


def count_prefix(keys, held):
    return next((index for index, key in enumerate(keys) if key not in held), len(keys))


@settings(max_examples=40)
@given(pieces, words)
def test_the_catalogue_finds_the_longest_prefix_that_is_held(pieces, word):
    catalogue, segments, keys = Catalogue(), segments_of(pieces), keys_of(word)
    for segment in segments:
        catalogue.add(segment)
    for segment in segments[::3]:
        catalogue.remove(segment.name)
    spans = catalogue.spans(keys)
    assert end_of(spans) == count_prefix(keys, {key for each in catalogue.segments.values() for key in each.keys})
    assert all(segment.keys[: end - first] == keys[first:end] for segment, first, end in spans)


@settings(max_examples=40)
@given(pieces, words, st.integers(0, 6))
def test_a_purge_leaves_just_the_whole_prefixes_before_its_key_and_the_cap_keeps_them_whole(pieces, word, room):
    segments, purged = segments_of(pieces), keys_of(word)[-1]
    prompts = [keys_of(word) for word, _ in pieces]

    def whole(held):
        return {key for keys in prompts for key in keys[: count_prefix(keys, held)]}

    def held(kept):
        return {key for each in kept for key in each.segment.keys[: each.num_chunks]}

    kept = survivors(segments, [Purge(1, [purged], scrubs=False)])
    assert held(kept) == whole({key for segment in segments for key in segment.keys} - {purged})
    chosen = newest(kept, {segment.name: index % 3 for index, segment in enumerate(segments)}, room * HEADER_BYTES, {})
    assert whole(held(chosen)) == held(chosen)
    assert sum(each.segment.offset(each.num_chunks) for each in chosen) <= room * HEADER_BYTES


@settings(max_examples=30)
@given(st.integers(0, 3 * 80 - 1))
def test_a_changed_byte_ends_a_segment_at_its_chunk(place):
    keys = chain("a", 3)
    segment = Segment(new_name(), "acme", None, b"".join(keys), 64, "", 0)
    body = pack(segment, [content(key, 64) for key in keys])[HEADER_BYTES:]
    assert np.array_equal(unpack(segment, 1, body[80:]), [content(key, 64) for key in keys[1:]])
    body[place] ^= 1
    assert len(unpack(segment, 0, body)) == place // 80


def test_a_header_of_version_1_opens_and_a_damaged_one_does_not():
    header = bytes.fromhex(HEADER_OF_VERSION_1)
    assert unseal(header, Segment) == Segment("name", "acme", None, b"k" * 16, 64, "log", 7)
    for place in [*range(12), *range(20, len(header))]:
        with pytest.raises(Unreadable):
            unseal(header[:place] + bytes([header[place] ^ 1]) + header[place + 1 :], Segment)


@pytest.mark.parametrize(
    "wrong",
    [
        {"url": "s3://id:hunter2@bucket/kv"},
        {"url": "s3://bucket?secret_key=hunter2"},
        {"url": "relative/folder"},
        {"url": "/"},
        {"endpoint": "https://id:hunter2@host"},
        {"url": "/mnt/kv", "endpoint": "https://host"},
    ],
)
def test_a_wrong_address_is_refused_without_being_quoted(wrong):
    with pytest.raises(ValidationError) as refusal:
        SharedConfig.model_validate({"url": "s3://bucket/kv", "capacity": "1GiB"} | wrong)
    assert "hunter2" not in str(refusal.value)
