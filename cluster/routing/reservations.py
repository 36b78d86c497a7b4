"""The room in the caches that each tenant's conversations have reserved, in marks. A shared prefix counts once."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence

from memplane.cluster.routing.conversations import LiveConversation
from memplane.kvpool.index.keys import Key

TAIL_MARKS = 1  # For what follows a prompt's last mark, its reply included.


class Reservations:
    def __init__(self) -> None:
        self.total = 0
        self.by_tenant = Counter[str]()
        """Only those that have some."""
        self._marks: dict[LiveConversation, Sequence[Key]] = {}
        self._num_users: dict[str, Counter[Key]] = {}

    def __contains__(self, conversation: LiveConversation) -> bool:
        return conversation in self._marks

    def needed(self, conversation: LiveConversation) -> int:
        """For one that has no reservation."""
        users = self._num_users.get(conversation.tenant, ())
        num_reserved = bisect_left(conversation.marks, True, key=lambda mark: mark not in users)
        return len(conversation.marks) - num_reserved + TAIL_MARKS

    def reserve(self, conversation: LiveConversation) -> None:
        """For its latest prompt. Call at each turn of one that has a reservation."""
        is_new = conversation not in self._marks
        num_kept = 0 if is_new else conversation.num_kept
        dropped = self._marks.get(conversation, ())[num_kept:]
        self._marks[conversation] = conversation.marks
        self._change(conversation.tenant, conversation.marks[num_kept:], dropped, TAIL_MARKS * is_new)

    def free(self, conversation: LiveConversation) -> None:
        if conversation in self._marks:
            self._change(conversation.tenant, (), self._marks.pop(conversation), -TAIL_MARKS)

    def _change(self, tenant: str, added: Sequence[Key], dropped: Sequence[Key], num_tail_marks: int) -> None:
        users = self._num_users.setdefault(tenant, Counter())
        num_before = len(users)
        users.update(added)
        for mark in dropped:
            users[mark] -= 1
            if not users[mark]:
                users.pop(mark)
        change = len(users) - num_before + num_tail_marks
        self.total += change
        self.by_tenant[tenant] += change
        if not self.by_tenant[tenant]:
            del self.by_tenant[tenant]
            del self._num_users[tenant]
