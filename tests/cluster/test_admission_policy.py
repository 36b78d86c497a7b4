"""Knowing conversations by their keys, and choosing which to hold, with time as an argument."""

import heapq
import itertools
import math
import random
from collections import Counter, OrderedDict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from stepped_pool import chain

from memplane.cluster.routing.conversations import REMEMBERED_S, Conversations
from memplane.cluster.routing.holds import Capacity, Holds
from memplane.cluster.routing.reservations import TAIL_MARKS, Reservations

SYSTEM = chain("system", 4)
MAX_HOLD_S = 20


def turn(conversations, marks, now_s=0.0):
    conversation = conversations.begin_turn("acme", marks, 256 * len(marks), now_s)
    if conversation:
        conversations.end_turn(conversation, now_s)
    return conversation


def test_a_conversation_is_known_again_though_its_last_turn_is_rendered_differently():
    conversations = Conversations()
    history = chain("task", 10, SYSTEM)
    first = turn(conversations, chain("with thinking", 2, history))
    for number in range(3):
        history = chain(number, 1, history)
        assert turn(conversations, chain("with thinking", 2, history)) is first
    assert first.has_advanced


def test_a_shared_system_prompt_a_fork_and_an_early_edit_each_begin_a_conversation():
    conversations = Conversations()
    history = chain("task", 10, SYSTEM)
    first = conversations.begin_turn("acme", history, 3600, 0)
    fork = turn(conversations, chain("subagent", 3, history))
    conversations.end_turn(first, 0)
    neighbour = turn(conversations, chain("other task", 10, SYSTEM))
    edited = turn(conversations, chain("edited", 8, neighbour.marks[:6]))
    assert [each.num_turns for each in (first, fork, neighbour, edited)] == [1] * 4
    assert turn(conversations, chain("more", 1, fork.marks)) is fork


def test_separate_questions_about_one_document_do_not_advance():
    conversations = Conversations()
    document = chain("document", 30)
    assert not any(turn(conversations, chain(number, 2, document)).has_advanced for number in range(10))


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 99), st.integers(0, 6), st.integers(0, 5), st.booleans()), max_size=40))
def test_reservations_count_each_mark_once_and_nothing_is_remembered_for_ever(edits):
    conversations, reservations, prompts, reserved = Conversations(max_marks=60), Reservations(), [SYSTEM], set()
    for number, (source, num_dropped, num_added, is_freed) in enumerate(edits):
        earlier = prompts[source % len(prompts)]
        prompts.append(chain(number, num_added, earlier[: max(len(earlier) - num_dropped, 0)]))
        if conversation := turn(conversations, prompts[-1]):
            assert conversation.marks == prompts[-1]
            reservations.reserve(conversation)
            reserved.add(conversation)
            if is_freed:
                reservations.free(conversation)
                reserved.remove(conversation)
        assert reservations.total == len({mark for each in reserved for mark in each.marks}) + TAIL_MARKS * len(
            reserved
        )
        assert conversations.num_marks <= 60
    for conversation in reserved:
        reservations.free(conversation)
    assert not any(vars(reservations).values())
    for number in range(1, 12):
        turn(conversations, chain(f"much later {number}", 1), 2 * REMEMBERED_S * number)
    assert conversations.num_marks == len(conversations._owners) == len(conversations._num_users) == 1


class World:
    """One engine that takes turns in order, with an LRU cache of marks. It prefills 10 of them a second."""

    def __init__(self, seed, agents, *, believed=100, real=100, turns=12, pause_s=0.3, max_hold_s=MAX_HOLD_S):
        self.rng, self.real, self.pause_s = random.Random(seed), real, pause_s
        self.capacity, self.holds, self.conversations = Capacity(believed, 10), Holds(max_hold_s), Conversations()
        self.cache, self.events, self.serials = OrderedDict(), [], itertools.count()
        self.now_s = self.free_s = 0.0
        self.held, self.waits_s, self.served = {}, [], []
        for number, tenant in enumerate(Counter(agents).elements()):
            self.at(number / 10, self.arrive, tenant, chain(number, self.rng.randint(7, 12)), turns)
        while self.events or self.held:
            look_s = min(self.holds.next_deadline_s, self.now_s + 0.25 if self.held else math.inf)
            if self.events and self.events[0][0] <= look_s:
                self.now_s, _, happen, arguments = heapq.heappop(self.events)
                happen(*arguments)
            else:
                self.now_s = look_s
            while conversation := self.holds.release(self.capacity, self.now_s, is_idle=self.free_s <= self.now_s):
                since_s, num_left = self.held.pop(conversation)
                self.waits_s.append(self.now_s - since_s)
                self.run(conversation, num_left)
            assert not self.held or self.now_s - self.free_s < 1.5  # It idles only for a moment.

    def at(self, time_s, happen, *arguments):
        heapq.heappush(self.events, (time_s, next(self.serials), happen, arguments))

    def arrive(self, tenant, marks, num_left):
        conversation = self.conversations.begin_turn(tenant, marks, 256 * len(marks) + 99 - num_left, self.now_s)
        if self.holds.arrive(conversation, self.capacity, self.now_s, may_hold=True):
            assert conversation.num_turns > 1
            self.held[conversation] = self.now_s, num_left
        else:
            self.run(conversation, num_left)

    def run(self, conversation, num_left):
        num_reused = sum(mark in self.cache for mark in conversation.marks)
        for mark in reversed(conversation.marks):
            self.cache[mark] = self.cache.pop(mark, None)
        while len(self.cache) > self.real:
            self.cache.popitem(last=False)
        self.free_s = max(self.free_s, self.now_s) + 0.1 + (len(conversation.marks) - num_reused) / 10
        self.at(self.free_s, self.end, conversation, num_reused, num_left - 1)

    def end(self, conversation, num_reused, num_left):
        self.holds.note_reuse(conversation, num_reused, self.capacity, self.now_s)
        self.holds.end(conversation, self.now_s, 0.1)
        self.conversations.end_turn(conversation, self.now_s)
        self.served.append(conversation.tenant)
        if num_left:
            marks = chain(num_left, int(self.rng.random() < 0.2), conversation.marks)
            pause_s = self.pause_s * self.rng.lognormvariate(0, 0.5)
            self.at(self.now_s + pause_s, self.arrive, conversation.tenant, marks, num_left)


@pytest.mark.parametrize("seed", range(12))
def test_every_turn_is_served_within_the_bound_and_silence_frees_everything(seed):
    num_agents = 20 + 3 * seed
    world = World(seed, {"acme": num_agents - 6, "globex": 6})
    holds = world.holds
    assert len(world.served) == 12 * num_agents
    assert 0 < max(world.waits_s) <= MAX_HOLD_S + 1e-9
    for _ in range(num_agents):
        holds._free_silent(world.now_s + holds.silence_s + 1)
    assert not any(vars(holds.reservations).values())
    assert not any((holds._held, holds._lines, holds._pausing, holds._safe_until_turn, holds._num_held_marks))


@pytest.mark.parametrize("seed", range(3))
def test_holding_finishes_the_same_work_sooner(seed):
    assert World(seed, {"acme": 20}).now_s < World(seed, {"acme": 20}, max_hold_s=0).now_s / 1.5


@pytest.mark.parametrize("seed", range(3))
def test_a_tenant_that_comes_last_with_fewer_agents_gets_more_than_their_quarter(seed):
    served = World(seed, {"flood": 24, "late": 8}, turns=30, max_hold_s=60).served
    assert Counter(served[64:300])["late"] > 236 / 3


@pytest.mark.parametrize(
    "setting",
    [
        {"agents": {"acme": 6}},
        {"agents": {"acme": 40}, "turns": 1},
        {"agents": {"acme": 20}, "believed": 5, "real": 5},
        {"agents": {"acme": 20}, "real": 1000},
        {"agents": {"acme": 20}, "pause_s": 120},
    ],
    ids=["within capacity", "one-shot", "each larger than the caches", "capacity underrated", "time to recompute"],
)
def test_nothing_is_held_for_nothing(setting):
    assert not any(World(0, **setting).waits_s)


@pytest.mark.parametrize("pause_s", [0.5, 30])
def test_the_silence_that_frees_room_follows_the_usual_pause(pause_s):
    assert 1.5 * pause_s < World(0, {"acme": 6}, pause_s=pause_s).holds.silence_s < 5 * pause_s
