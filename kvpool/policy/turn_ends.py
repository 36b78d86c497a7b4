"""Says which checkpoints a conversation has left behind.

Each turn ends in a checkpoint or two, and one may be as large as thousands of tokens' KV. Once a conversation is two
turns further on, only an edit far back would use it, and that can resume from the stride.
"""

from collections import OrderedDict
from dataclasses import dataclass, field

from memplane.kvpool.index.keys import Key
from memplane.kvpool.policy.base import Turn

REMEMBERED_ENDS = 1 << 16  # One that is forgotten stays until it is evicted.


@dataclass(slots=True)
class _End:
    num_resumed: int = 0
    replies: set[Key] = field(default_factory=set)
    """The ends of the replies to this prompt. A client may not send a reply back as it was made."""


class TurnEnds:
    """A checkpoint is known by the key that it follows."""

    def __init__(self) -> None:
        self._ends: OrderedDict[Key, _End] = OrderedDict()

    def record(self, turn: Turn) -> list[Key]:
        """Returns those that are now of no use. One from which two conversations have gone on is kept."""
        own = [turn.keys[end - 1] for end in turn.own_ends]
        if all(key in self._ends for key in own):
            return []
        *older, resumed = [key for key in turn.keys if key in self._ends] or [b""]
        if resumed and resumed not in own:
            self._ends[resumed].num_resumed += 1
        for key in own:
            self._ends.setdefault(key, _End())
        self._ends[own[0]].replies.update(own[1:])
        spent = []
        for key in older:
            if key not in own and (end := self._ends.get(key)) and end.num_resumed <= 1:
                replies = [reply for reply in end.replies - {*own, resumed} if reply in self._ends]
                spent += [key, *(reply for reply in replies if not self._ends[reply].num_resumed)]
        for key in spent:
            self._ends.pop(key, None)
        while len(self._ends) > REMEMBERED_ENDS:
            self._ends.popitem(last=False)
        return spent
