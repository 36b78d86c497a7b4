"""Knows a conversation by its prompts' chunk keys, since most clients send no session id.

It looks at one key for each few hundred tokens, a mark. A prompt continues the conversation that alone has its last
known mark, if it keeps at least half of that conversation's own marks. So the last turn may be rendered differently.

    | shared with others | its own: kept | its own: dropped
                                         \\ new

Any other prompt begins a conversation: a fork, an edit far back, or one that only shares a system prompt.
"""

from bisect import bisect_left
from collections import Counter, OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

from memplane.kvpool.index.keys import Key

MARK_TOKENS = 256
MAX_MARKS = 1 << 19
REMEMBERED_S = 900.0
FORGOTTEN_AT_ONCE = 4  # So that no request pays for a whole night's.


@dataclass(eq=False, slots=True)
class LiveConversation:
    tenant: str
    marks: Sequence[Key]
    most_tokens: int
    num_turns: int = 1
    num_kept: int = 0
    """The marks that its latest prompt had in common with the one before."""
    has_advanced: bool = False
    """Its latest prompt built on the one before. Separate questions about one document do not."""
    ended_s: float | None = None
    """None during a turn."""
    gap_s: float = 0.0
    """Before its latest turn."""


def marks_of(keys: Sequence[Key], chunk_tokens: int) -> Sequence[Key]:
    stride = mark_tokens(chunk_tokens) // chunk_tokens
    return keys[stride - 1 :: stride]


def mark_tokens(chunk_tokens: int) -> int:
    return max(MARK_TOKENS // chunk_tokens, 1) * chunk_tokens


class Conversations:
    def __init__(self, max_marks: int = MAX_MARKS) -> None:
        self.num_marks = 0
        """Of all conversations, each counted in full."""
        self._max_marks = max_marks
        self._owners: dict[Key, LiveConversation | None] = {}  # None for a mark that several have had.
        self._num_users = Counter[Key]()
        self._silent: OrderedDict[LiveConversation, float] = OrderedDict()  # Since when, longest first.

    def begin_turn(self, tenant: str, marks: Sequence[Key], num_tokens: int, now_s: float) -> LiveConversation | None:
        """Follow with `end_turn`. None if the prompt has no mark by which it could be known again."""
        num_known = bisect_left(marks, True, key=lambda mark: mark not in self._owners)
        known = self._owners[marks[num_known - 1]] if num_known else None
        if known and known in self._silent and known.tenant == tenant and self._keeps_most(known, num_known):
            known.gap_s = now_s - self._silent.pop(known)
            known.ended_s = None
            known.num_turns += 1
            has_grown = num_known == len(known.marks) and num_tokens > known.most_tokens
            known.has_advanced = has_grown or num_known > known.num_kept
            known.most_tokens = max(known.most_tokens, num_tokens)
            known.num_kept = num_known
            self._drop(known.marks[num_known:])
            self._add(known, marks[num_known:])
            known.marks = marks
            return known
        if num_known == len(marks):
            return None
        conversation = LiveConversation(tenant, marks, num_tokens, num_kept=len(marks))
        self._add(conversation, marks)
        return conversation

    def end_turn(self, conversation: LiveConversation, now_s: float) -> None:
        conversation.ended_s = now_s
        self._silent[conversation] = now_s
        for _ in range(FORGOTTEN_AT_ONCE):
            if self._silent and now_s - next(iter(self._silent.values())) > REMEMBERED_S:
                self._forget_oldest()
        while self._silent and self.num_marks > self._max_marks:
            self._forget_oldest()

    def _keeps_most(self, conversation: LiveConversation, num_known: int) -> bool:
        num_shared = bisect_left(conversation.marks, True, key=lambda mark: self._owners[mark] is conversation)
        return num_known - num_shared >= len(conversation.marks) - num_known

    def _forget_oldest(self) -> None:
        conversation, _ = self._silent.popitem(last=False)
        self._drop(conversation.marks)

    def _add(self, conversation: LiveConversation, marks: Sequence[Key]) -> None:
        self.num_marks += len(marks)
        self._num_users.update(marks)
        for mark in marks:
            self._owners[mark] = None if mark in self._owners else conversation

    def _drop(self, marks: Sequence[Key]) -> None:
        self.num_marks -= len(marks)
        for mark in marks:
            self._num_users[mark] -= 1
            if not self._num_users[mark]:
                self._num_users.pop(mark)
                del self._owners[mark]
