"""A router's view of a shard, through its journal."""

from hypothesis import given
from hypothesis import strategies as st
from stepped_pool import chain

from memplane.kvpool.events import journal
from memplane.kvpool.events.journal import Journal
from memplane.kvpool.events.view import PrefixIndex
from memplane.kvpool.index.keys import checkpoint_keys, part_keys
from memplane.kvpool.index.tree import Chunk, Tree
from memplane.kvpool.policy.base import LastUse, Lru

SYSTEM = chain("system", 11)
PROMPTS = [chain(name, 30, SYSTEM if name < 3 else ()) for name in range(5)]


def store(tree, keys):
    for parent, key in zip([None, *keys], keys, strict=False):
        if key not in tree.chunks:
            tree.insert(Chunk(key, tree.chunks.get(parent), LastUse(0)))


def catch_up(view, shard):
    view.apply("node", shard.since(*view.position("node")))


STEPS = st.tuples(
    st.sampled_from(["store", "store", "evict", "hear", "lose", "repeat", "restart"]),
    st.sampled_from(PROMPTS),
    st.integers(1, 30),
)


@given(st.lists(STEPS, max_size=40))
def test_whatever_is_lost_repeated_or_restarted_the_view_converges_and_credits_nothing_that_is_gone(steps):
    tree, view = Tree(Lru()), PrefixIndex()
    shard = Journal("0", [tree])
    last = shard.since(None, 0)
    for number, (step, keys, length) in enumerate(steps, 1):
        if step == "store":
            store(tree, keys[:length])
        elif step == "evict" and keys[length - 1] in tree.chunks:
            tree.remove(tree.chunks[keys[length - 1]])
        elif step == "hear":
            view.apply("node", last := shard.since(last.epoch, last.serial))
        elif step == "lose":
            last = shard.since(last.epoch, last.serial)
        elif step == "repeat":
            view.apply("node", last)
        elif step == "restart":
            shard = Journal(str(number), [tree := Tree(Lru())])
    catch_up(view, shard)
    catch_up(fresh := PrefixIndex(), Journal("fresh", [tree]))
    assert len(view.holders) == len(fresh.holders)
    for keys in PROMPTS:
        held, credited = tree.count_prefix(keys), view.holders.match(keys).get(("node", 0), 0)
        assert credited == fresh.holders.match(keys).get(("node", 0), 0)
        assert credited == held or (0 < credited < held and tree.chunks[keys[held - 1]].children)


def test_a_shared_prefix_is_known_to_its_last_chunk_and_a_long_one_by_few_keys():
    tree, view = Tree(Lru()), PrefixIndex()
    shard = Journal("", [tree])
    for name in "ab":
        store(tree, chain(name, 1000, SYSTEM))
    catch_up(view, shard)
    assert view.holders.match(chain("c", 5, SYSTEM)) == {("node", 0): 11}
    assert len(view.holders) < len(tree.chunks) / 6


def test_the_view_is_bounded_and_a_reader_far_behind_gets_a_snapshot(monkeypatch):
    monkeypatch.setattr(journal, "MAX_KEYS_PER_TIER", 50)
    tree, view = Tree(Lru()), PrefixIndex()
    catch_up(view, shard := Journal("", [tree]))
    for name in range(journal.KEPT_BATCHES + 1):
        store(tree, last := chain(name, 1))
        shard.publish()
    assert shard.since(*view.position("node")).after is None
    catch_up(view, shard)
    assert (len(view.holders), view.holders.match(last)) == (50, {("node", 0): 1})
    view.forget("node")
    assert not len(view.holders)


def test_each_part_and_each_chunk_of_a_checkpoint_has_a_key_of_its_own():
    keys = [*SYSTEM, *(key for last in SYSTEM for key in checkpoint_keys(last, 2))]
    chains = [part_keys(keys, part) for part in range(8)]
    assert chains[0] == keys
    assert len({key for keys in chains for key in keys}) == 24 * len(SYSTEM)
