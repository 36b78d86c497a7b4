"""Decides which conversations to hold back, so that the rest keep their contexts cached. Time is an argument.

A conversation reserves room at its second turn, since a first cannot be told from a one-shot prompt. It keeps that room
until it falls silent, or is held. A turn is held only if all of these are so:

- the reservations exceed the caches, or would with those that are held already;
- a conversation has lately come back on time and found its context gone, so a wrong idea of the capacity is harmless;
- computing the contexts again at each turn would take much of the engines' time;
- its tenant has reserved more than an equal share.

It goes on when there is room, when its tenant falls below its share, when replicas are often idle, or at its deadline.
A moment's idleness is not enough: one that is let in with no room pushes out others, which are held in turn.

Never held: a context larger than the capacity, a workflow's call, a stream that moves, a request that names its
replica, and a turn that comes while `http.max_queued` others are held. A held turn is never refused afterwards.

Limits: where tools take so long that the engines would idle, holding cost 6% of the throughput in simulation. It gains
little if the deadline is shorter than the time to compute every held context once. Each model counts the whole pool as
its own, so models that overflow it only together are not held. An ingress knows only the turns that it has served.
"""

import math
from collections import OrderedDict, deque
from typing import NamedTuple

from memplane.cluster.routing.conversations import LiveConversation
from memplane.cluster.routing.reservations import Reservations

REFILL_SHARE = 0.9  # Of the capacity. The rest is for the growth of those that are in.
SAFE_TURNS = 16  # After a hold, so that a context is used for a while once it has been computed.
IDLE_SHARE = 0.25  # Of the last few seconds.
IDLE_MEMORY_S = 3.0
BEARABLE_PREFILL_SHARE = 0.5  # Of the engines' time.
LOST_SHARE = 1 / 8  # Of a context. A smaller miss is no sign of eviction.
REMEMBERED_GAPS = 128
GAPS_PER_ESTIMATE = 8
USUAL_GAP_QUANTILE = 0.9
SILENCE_GAPS = 1.5
FIRST_SILENCE_S = 5.0
FREED_AT_ONCE = 16


class Capacity(NamedTuple):
    num_marks: float
    marks_per_s: float
    """In prefill, on all replicas together."""


class _Held(NamedTuple):
    deadline_s: float
    num_marks: int


class Holds:
    def __init__(self, max_hold_s: float) -> None:
        self.reservations = Reservations()
        self.silence_s = FIRST_SILENCE_S
        """After this, a conversation is taken to have ended."""
        self._max_hold_s = max_hold_s
        self._held: OrderedDict[LiveConversation, _Held] = OrderedDict()
        self._lines: dict[str, OrderedDict[LiveConversation, None]] = {}
        self._num_held_marks = 0
        self._pausing: OrderedDict[LiveConversation, float] = OrderedDict()  # Booked, and between turns since then.
        self._safe_until_turn: dict[LiveConversation, int] = {}
        self._gaps_s: deque[float] = deque(maxlen=REMEMBERED_GAPS)
        self._num_gaps = 0
        self._usual_gap_s = 0.0
        self._reply_s = 0.0
        self._lost_s = -math.inf
        self._idle_share = 0.0
        self._was_idle = False
        self._looked_s = 0.0

    def __len__(self) -> int:
        return len(self._held)

    @property
    def next_deadline_s(self) -> float:
        return next(iter(self._held.values())).deadline_s if self._held else math.inf

    def arrive(self, conversation: LiveConversation, capacity: Capacity, now_s: float, *, may_hold: bool) -> bool:
        """Returns whether this turn is held. Follow with `end`."""
        if conversation.num_turns == 1:
            return False
        self._pausing.pop(conversation, None)
        self._free_silent(now_s)
        if may_hold:
            self._learn_gap(conversation.gap_s)
        if len(conversation.marks) >= capacity.num_marks:  # No wait would make room for it.
            self._free(conversation)
            return False
        num_ahead = 0 if conversation in self.reservations else self._num_held_marks
        self.reservations.reserve(conversation)
        if self.reservations.total + num_ahead <= capacity.num_marks or not conversation.has_advanced:
            return False
        if not may_hold or not self._is_thrashing(capacity, now_s) or self._is_spared(conversation, capacity):
            return False
        self._free(conversation)
        self._held[conversation] = _Held(now_s + self._max_hold_s, self.reservations.needed(conversation))
        self._num_held_marks += self._held[conversation].num_marks
        self._lines.setdefault(conversation.tenant, OrderedDict())[conversation] = None
        return True

    def release(self, capacity: Capacity, now_s: float, *, is_idle: bool) -> LiveConversation | None:
        """The next that may go on, if any. `is_idle`: a replica has nothing to do."""
        if not self._held:
            return None
        self._note_idleness(now_s, is_idle=is_idle)
        self._free_silent(now_s)
        if now_s >= self.next_deadline_s:  # It gets no safe turns: too many could be in that cannot be held.
            return self._let_in(next(iter(self._held)))
        tenant = min(self._lines, key=self.reservations.by_tenant.__getitem__)
        conversation = next(iter(self._lines[tenant]))
        needed = self.reservations.needed(conversation)
        has_room = self.reservations.total + needed <= REFILL_SHARE * capacity.num_marks or not self.reservations.total
        is_owed = self.reservations.by_tenant[tenant] + needed <= REFILL_SHARE * self._share(capacity, tenant)
        if not ((is_idle and self._idle_share >= IDLE_SHARE) or has_room or is_owed):
            return None
        self._safe_until_turn[conversation] = conversation.num_turns + SAFE_TURNS
        return self._let_in(conversation)

    def note_reuse(self, conversation: LiveConversation, num_marks: float, capacity: Capacity, now_s: float) -> None:
        """How much of its prompt the engine found cached."""
        is_lost = conversation.num_kept - num_marks > LOST_SHARE * conversation.num_kept
        is_due = conversation.has_advanced and conversation.gap_s <= self.silence_s
        if is_lost and is_due and self.reservations.total + self._num_held_marks > capacity.num_marks:
            self._lost_s = now_s

    def end(self, conversation: LiveConversation, now_s: float, reply_s: float | None = None) -> None:
        """Its turn has ended, or was given up. `reply_s` is the time since its first token."""
        if conversation in self._held:
            self._unhold(conversation)
        if conversation in self.reservations:
            self._pausing[conversation] = now_s
        if reply_s is not None:
            self._reply_s += (reply_s - self._reply_s) / GAPS_PER_ESTIMATE

    def _note_idleness(self, now_s: float, *, is_idle: bool) -> None:
        weight = 1 - math.exp(-(now_s - self._looked_s) / IDLE_MEMORY_S)
        self._idle_share += weight * (self._was_idle - self._idle_share)
        self._was_idle = is_idle
        self._looked_s = now_s

    def _is_thrashing(self, capacity: Capacity, now_s: float) -> bool:
        prefill_s = (self.reservations.total + self._num_held_marks) / capacity.marks_per_s
        is_costly = prefill_s > BEARABLE_PREFILL_SHARE * (self._usual_gap_s + self._reply_s)
        return is_costly and now_s - self._lost_s < self._max_hold_s

    def _is_spared(self, conversation: LiveConversation, capacity: Capacity) -> bool:
        if conversation.num_turns < self._safe_until_turn.get(conversation, 0):
            return True
        tenant = conversation.tenant
        return tenant not in self._lines and self.reservations.by_tenant[tenant] <= self._share(capacity, tenant)

    def _share(self, capacity: Capacity, tenant: str) -> float:
        return capacity.num_marks / (len(self.reservations.by_tenant) + (tenant not in self.reservations.by_tenant))

    def _let_in(self, conversation: LiveConversation) -> LiveConversation:
        self._unhold(conversation)
        self.reservations.reserve(conversation)
        return conversation

    def _unhold(self, conversation: LiveConversation) -> None:
        self._num_held_marks -= self._held.pop(conversation).num_marks
        del self._lines[conversation.tenant][conversation]
        if not self._lines[conversation.tenant]:
            del self._lines[conversation.tenant]

    def _free(self, conversation: LiveConversation) -> None:
        self.reservations.free(conversation)
        self._safe_until_turn.pop(conversation, None)

    def _free_silent(self, now_s: float) -> None:
        for _ in range(FREED_AT_ONCE):
            if not self._pausing or now_s - next(iter(self._pausing.values())) <= self.silence_s:
                return
            conversation, _ = self._pausing.popitem(last=False)
            self._free(conversation)

    def _learn_gap(self, gap_s: float) -> None:
        self._gaps_s.append(gap_s)
        self._num_gaps += 1
        if self._num_gaps % GAPS_PER_ESTIMATE == 0:
            gaps_s = sorted(self._gaps_s)
            self._usual_gap_s = gaps_s[len(gaps_s) // 2]
            self.silence_s = SILENCE_GAPS * gaps_s[int(USUAL_GAP_QUANTILE * len(gaps_s))]
