from array import array
from contextlib import suppress
from copy import deepcopy
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from memplane.engine.protocols import key_cache
from memplane.engine.protocols.key_cache import KeyCache
from memplane.engine.protocols.packed_tokens import PackedTokens, pack
from memplane.kvpool.index import keys
from memplane.kvpool.index.keys import KeyChain, Media

ROOT = bytes(16)
CHOICES = {
    "model": [ROOT, b"another model..."],
    "chunk_tokens": [1, 2],
    "lookahead": [0, 1],
    "salt": ["a", "b"],
    "adapter": [None, "x"],
    "media": [[], [Media("image", 1, 2)]],
}
SETTINGS = st.fixed_dictionaries({name: st.sampled_from(values) for name, values in CHOICES.items()})
EDITS = st.tuples(st.integers(0, 30), st.lists(st.integers(0, 1), max_size=20))


@given(SETTINGS, st.lists(st.tuples(EDITS, st.sampled_from(["", *CHOICES]), SETTINGS), max_size=8))
def test_its_keys_are_those_of_a_chain_whatever_came_before(settings, steps):
    cache = KeyCache()
    tokens = []
    with patch.multiple(key_cache, SEGMENT_CHUNKS=2, MAX_SEGMENTS=8):
        for (num_kept, added), changed, others in steps:
            tokens = tokens[:num_kept] + added
            settings = {name: others[name] if name == changed else value for name, value in settings.items()}
            chain = KeyChain(**settings)
            chain.extend(tokens)
            assert cache.keys(tokens, **settings) == chain.keys
            assert cache.keys(PackedTokens(array("I", tokens)), **settings) == chain.keys
            assert len(cache._segments) <= 8


def test_only_the_new_end_of_a_prompt_is_hashed_and_only_under_the_same_salt():
    cache = KeyCache()
    tokens = list(range(4 * 330))
    cache.keys(tokens[: 4 * 320], ROOT, 4, salt="a")
    for salt, num_hashed in (("a", 10), ("b", 330)):
        with patch.object(keys, "blake3", wraps=keys.blake3) as hashing:
            cache.keys(tokens, ROOT, 4, salt=salt)
        assert hashing.call_count == 1 + num_hashed


@pytest.mark.parametrize("method", [name for name in vars(list) if name not in ("__init__", "__new__")])
def test_no_method_of_a_list_leaves_a_stale_array_behind(method):
    for arguments in ((), (2,), ([7],), (0, 7)):
        tokens = PackedTokens(array("I", [3, 1, 2]))
        with suppress(TypeError, ValueError):
            getattr(tokens, method)(*arguments)
        if all(isinstance(each, int) for each in tokens):
            assert pack(tokens).tolist() == tokens == pack(deepcopy(tokens)).tolist()
