"""The lifetime policy, on made-up traffic of several kinds."""

import itertools
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from memplane.benchmarks.simulator import Optimum, replay, replay_tiered
from memplane.benchmarks.traces import Request
from memplane.kvpool.policy import lifetime, reuse_model
from memplane.kvpool.policy.base import FinishedRequest, Lru
from memplane.kvpool.policy.lifetime import Lifetime

numbers = itertools.count()


def new(count):
    return [next(numbers).to_bytes(8) for _ in range(count)]


def trace_of(events):
    ordered = enumerate(sorted(events, key=lambda event: event[0]))
    return [
        Request(t + index * 1e-6, FinishedRequest(keys, len(keys), 512, 100, 0, tool))
        for index, (t, keys, tool) in ordered
    ]


def chats(rng, spread=1.0):
    systems = [new(4) for _ in range(5)]
    for _ in range(500):
        time_s, keys = rng.uniform(0, 1200), rng.choice(systems)
        for _ in range(1 + int(rng.expovariate(1 / 3))):
            yield time_s, (keys := keys + new(rng.randint(1, 5))), False
            time_s += rng.lognormvariate(3.5, spread)


def punctual_chats(rng):
    return chats(rng, spread=0.2)


def popular_documents(rng):
    documents = [new(rng.randint(4, 30)) for _ in range(500)]
    chosen = rng.choices(documents, [1 / rank for rank in range(1, 501)], k=1500)
    return [(index / 3, document + new(2), False) for index, document in enumerate(chosen)]


def passing_fashions(rng):
    documents = [new(10)]
    for index in range(1500):
        documents += [new(rng.randint(4, 20))] if rng.random() < 0.2 else []
        yield index / 2, documents[-1 - min(int(rng.expovariate(1 / 25)), len(documents) - 1)] + new(1), False


def agents(rng):
    """Only a tool call is ever followed by another turn."""
    for _ in range(900):
        time_s, keys, goes_on = rng.uniform(0, 900), [], True
        while goes_on:
            goes_on = rng.random() < 0.4
            yield time_s, (keys := keys + new(6)), goes_on
            time_s += rng.uniform(20, 40)


def hit_rates(trace, policy, capacities):
    total = sum(len(turn.keys) for _, turn in trace)
    return [sum(hits) / total for hits in replay(trace, policy, capacities)]


@pytest.mark.parametrize("traffic", [chats, punctual_chats, popular_documents, passing_fashions, agents])
def test_it_beats_lru_when_room_is_short_and_is_never_far_behind(traffic):
    trace, capacities = trace_of(traffic(random.Random(0))), [80, 160, 320, 640, 1280]
    ours, lru, optimum = (hit_rates(trace, policy, capacities) for policy in (Lifetime(), Lru(), Optimum(trace)))
    assert ours[0] > lru[0] + 0.02
    assert all(low - 0.01 <= rate <= high for rate, low, high in zip(ours, lru, optimum, strict=True))


def test_it_learns_that_tool_calls_come_back():
    trace = trace_of(agents(random.Random(0)))
    blind = [Request(time_s, turn._replace(tool_call=False)) for time_s, turn in trace]
    assert hit_rates(trace, Lifetime(), [200])[0] > hit_rates(blind, Lifetime(), [200])[0] + 0.1


def test_it_spares_a_full_disk_the_chunks_that_never_come_back():
    trace = trace_of(agents(random.Random(0)))
    ours, lru = (replay_tiered(trace, policy, 80, 300) for policy in (Lifetime(), Lru()))
    assert ours.num_writes < 0.7 * lru.num_writes and ours.num_hits >= lru.num_hits


def test_its_memory_is_bounded(monkeypatch):
    monkeypatch.setattr(lifetime, "REMEMBERED_CHUNKS", 100)
    monkeypatch.setattr(reuse_model, "MAX_WAITS", 50)
    policy, trace = Lifetime(), trace_of(chats(random.Random(0)))
    replay(trace, policy, [100])
    assert len(policy._recent) + len(policy._older) <= 2 * (100 + max(len(turn.keys) for _, turn in trace))


@given(st.lists(st.tuples(st.text("ab", min_size=1, max_size=6), st.integers(0, 6), st.floats(0, 1e7)), max_size=40))
def test_the_runs_of_any_turn_cover_it_in_order_and_have_a_worth(turns):
    policy, now_s, visits = Lifetime(), 0.0, []
    for text, num_prompt_chunks, gap_s in turns:
        keys, now_s = [text[: end + 1].encode() for end in range(len(text))], now_s + gap_s
        runs = policy.record(FinishedRequest(keys, min(num_prompt_chunks, len(keys)), 32, 1, duration_s=3), now_s)
        ends = [run.end for run in runs]
        assert ends == sorted(set(ends)) and ends[0] > 0 and ends[-1] == len(keys)
        visits += [run.visit for run in runs]
    assert all(0 <= policy.worth(visit, now_s) < 1e6 for visit in visits)
