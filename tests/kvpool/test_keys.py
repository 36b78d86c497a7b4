import os
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from memplane.kvpool.index.keys import KeyChain, Media, model_root

ROOT = model_root({"weights": ["ab"], "dtype": "float32"})
GOLDEN = ["e7178d458f23c1f3c40c44affa53fdec", "b5996565d1e2d1ed828f3007e609d585"]
tokens = st.lists(st.integers(0, 2**32 - 1), max_size=40)


def keys_of(sequence, root=ROOT, **options):
    chain = KeyChain(root, 4, **({"salt": "acme"} | options))
    chain.extend(sequence)
    return chain.keys


@pytest.mark.parametrize("hash_seed", ["0", "1", "random"])
def test_every_process_and_release_gives_the_same_keys(hash_seed):
    program = (
        "from memplane.kvpool.index.keys import *;"
        "chain = KeyChain(model_root({'weights': ['ab'], 'dtype': 'float32'}), 4, salt='acme', adapter='cd',"
        "media=[Media('ef', 5, 2)]); chain.extend(range(9)); print(*map(bytes.hex, chain.keys))"
    )
    output = subprocess.check_output([sys.executable, "-c", program], env=os.environ | {"PYTHONHASHSEED": hash_seed})
    assert output.decode().split() == GOLDEN


@given(tokens, tokens, tokens)
def test_two_sequences_share_keys_for_exactly_their_common_chunks(head, left, right):
    first, second = head + left, head + right
    common = max(end for end in range(len(first) + 1) if first[:end] == second[:end]) // 4
    assert set(keys_of(first)) & set(keys_of(second)) == set(keys_of(first)[:common])


@given(tokens, st.integers(0, 40))
def test_a_chain_grown_in_steps_equals_one_made_at_once(sequence, cut):
    chain = KeyChain(ROOT, 4, salt="acme")
    chain.extend(sequence[:cut])
    chain.extend(sequence)
    assert chain.keys == keys_of(sequence)


@pytest.mark.parametrize(
    "other", [{"root": model_root({"weights": ["ab"], "dtype": "bfloat16"})}, {"salt": "globex"}, {"adapter": "cd"}]
)
def test_another_model_tenant_or_adapter_shares_no_key(other):
    assert set(keys_of(range(16))).isdisjoint(keys_of(range(16), **other))


@pytest.mark.parametrize("other", [[Media("dog", 6, 4)], [Media("cat", 7, 4)], [Media("cat", 6, 5)], []])
def test_another_image_changes_every_key_from_the_chunk_where_it_starts(other):
    cat, changed = keys_of(range(16), media=[Media("cat", 6, 4)]), keys_of(range(16), media=other)
    assert set(cat) & set(changed) == {cat[0]}
