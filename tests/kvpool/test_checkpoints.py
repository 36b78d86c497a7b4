"""Checkpoints are branches of the tree, so the shard's tiers, pins and purges must treat them as part of a prompt."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from stepped_pool import CHUNK, SteppedPool, chain, disk_config

from memplane.kvpool.events.journal import Journal
from memplane.kvpool.index.keys import KeyChain, Media, checkpoint_keys, part_keys
from memplane.kvpool.policy.base import FinishedRequest
from memplane.kvpool.purge import Purge, Purges

A = chain("a", 12)


def through(keys, end, length=2):
    return [*keys[:end], *checkpoint_keys(keys[end - 1], length)]


@pytest.fixture
def pool(tmp_path):
    pool = SteppedPool(64, [disk_config(tmp_path, 64)])
    yield pool
    pool.close()


def ends(pool, keys=A):
    return pool.shard.checkpoints(keys).ends


def take_turn(pool, keys, own_ends, resumed=()):
    for end in own_ends:
        pool.store(through(keys, end))
    turn = FinishedRequest(
        keys[: own_ends[-1]], own_ends[0], 64, 9, checkpoints=[*resumed, *own_ends], own_ends=own_ends
    )
    pool.shard.end_turn("request", turn, now_s=pool.now_s)
    pool.wait(1)


def test_only_a_whole_checkpoint_is_found_in_dram_and_after_a_restart(pool):
    for keys in (A[:6], through(A, 2), through(A, 4, 3), through(A, 5, 3)[:-1]):
        pool.store(keys)
    assert pool.shard.checkpoints(A) == ([2, 4], 6, ())
    assert pool.tier(0)["checkpoint_bytes"] == 7 * CHUNK
    assert pool.flush() == 0
    pool.restart()
    assert pool.shard.checkpoints(A) == ([2, 4], 6, ())
    assert pool.load(through(A, 4, 3)) == 7


def test_a_purge_takes_every_checkpoint_that_follows_its_chunk_from_every_tier(pool):
    for end in (2, 3, 5):
        pool.store(through(A, end))
    pool.flush()
    Purges(pool.shard, ["disk"]).apply([Purge(1, [A[2]], scrubs=True)], 1)
    assert pool.shard.checkpoints(A) == ([2], 2, ())
    assert (pool.tier(0)["chunks"], pool.tier(1)["chunks"], pool.tier(0)["checkpoint_bytes"]) == (4, 4, 2 * CHUNK)


def test_a_checkpoint_does_not_keep_the_start_of_an_erased_session(pool):
    other = chain("b", 1, A[:1])
    for keys in (through(A, 1), through(A, 2), through(A, 4), other):
        pool.store(keys)
    Purges(pool.shard, ["disk"]).apply([Purge(1, [], scrubs=True, branches=[A[:3]])], 1)
    assert set(pool.dram.chunks) == {*through(A, 1), *other}


def test_a_pin_ends_with_the_latest_checkpoint_that_every_part_has():
    pool = SteppedPool(96)
    for keys in (A[:6], through(A, 3), through(A, 5), part_keys(A[:6], 1), part_keys(through(A, 3), 1)):
        pool.store(keys)
    assert pool.pin(A[:6], 60, num_parts=2, with_checkpoint=True) == 3
    pool.store(chain("flood", 96))
    assert [pool.held(part_keys(through(A, 3), part)) for part in range(2)] == [5, 5]
    assert pool.pin(A[:2], 60, with_checkpoint=True) == 0


def test_routers_hear_where_a_prompt_ends_and_nothing_of_its_checkpoint(pool):
    journal = Journal("epoch", [pool.dram], run_chunks=255)
    pool.store(through(A, 5))
    assert set(journal.since(None, 0).changes[0].added) == {A[0], A[4]}


def test_a_conversation_keeps_the_checkpoints_of_its_last_two_turns(pool):
    unsent_reply = chain("reply", 1, A[:2])
    take_turn(pool, unsent_reply, [2, 3])
    take_turn(pool, A, [4], resumed=[2])
    pool.flush()
    assert (ends(pool), ends(pool, unsent_reply)) == ([2, 4], [2, 3])
    take_turn(pool, A, [6, 7], resumed=[4])
    assert (ends(pool), ends(pool, unsent_reply)) == ([4, 6, 7], [])
    take_turn(pool, A, [7, 8], resumed=[7])
    take_turn(pool, A, [10], resumed=[8])
    assert ends(pool) == [8, 10]


def test_a_checkpoint_that_is_shared_or_pinned_outlasts_later_turns(pool):
    take_turn(pool, A, [2])
    take_turn(pool, chain("b", 1, A[:2]), [3], resumed=[2])
    take_turn(pool, A, [4], resumed=[2])
    assert pool.pin(A[:4], 60, with_checkpoint=True) == 4
    for end in (6, 8, 10):
        take_turn(pool, A, [end], resumed=[end - 2])
    assert ends(pool) == [2, 4, 8, 10]


def test_a_checkpoint_at_which_many_short_questions_end_outlasts_one_long_conversation(pool):
    for _ in range(20):
        take_turn(pool, A, [2])
    for end in (4, 6, 8):
        take_turn(pool, A, [end], resumed=[end - 2])
    assert ends(pool) == [2, 6, 8]


@given(st.integers(0, 3), st.integers(0, 22), st.integers(0, 23), st.booleans())
def test_a_key_covers_its_chunk_and_the_lookahead_and_no_more(lookahead, changed, split, is_image):
    def keys(tokens, media=()):
        chain = KeyChain(bytes(16), 4, salt="", media=media, lookahead=lookahead)
        chain.extend(tokens[:split])
        chain.extend(tokens)
        return chain.keys

    tokens = list(range(23))
    other = (
        keys(tokens, [Media("cat", changed, 1)]) if is_image else keys([*tokens[:changed], 99, *tokens[changed + 1 :]])
    )
    expected = [changed >= 4 * (index + 1) + lookahead for index in range((23 - lookahead) // 4)]
    assert [a == b for a, b in zip(keys(tokens), other, strict=True)] == expected
