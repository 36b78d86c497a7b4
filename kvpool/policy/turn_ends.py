"""Says which checkpoints a conversation has left behind.

Each turn ends in a checkpoint or two, and one may be as large as thousands of tokens' KV. Once a conversation is two
turns further on, only an edit far back would use it, and that can resume from the stride.
"""

from collections import OrderedDict
from dataclasses import dataclass, field

from memplane.kvpool.index.keys import Key
from memplane.kvpool.policy.base import FinishedRequest

REMEMBERED_ENDS = 1 << 16  # One that is forgotten stays until it is evicted.
SHARED_REPEATS = 8  # One conversation seldom ends this many turns in a chunk. Short questions after one prompt do.


@dataclass(slots=True)
class _End:
    num_resumed: int = 0
    """By turns that ended further on."""
    num_repeats: int = 0
    """Turns that ended here too."""
    replies: set[Key] = field(default_factory=set)
    """The ends of the replies to this prompt. A client may not send a reply back as it was made."""

    @property
    def is_shared(self) -> bool:
        return self.num_resumed > 1 or self.num_repeats >= SHARED_REPEATS


class TurnEnds:
    """A checkpoint is known by the key that it follows."""

    def __init__(self) -> None:
        self._ends: OrderedDict[Key, _End] = OrderedDict()

    def record(self, turn: FinishedRequest) -> list[Key]:
        """Returns those that are now of no use. One that conversations share is kept."""
        own = [turn.keys[end - 1] for end in turn.own_ends]
        if own and own[0] in self._ends:
            self._ends[own[0]].num_repeats += 1
        if all(key in self._ends for key in own):
            return []
        earlier = [key for key in turn.keys if key in self._ends]
        resumed = earlier.pop() if earlier else None
        if resumed and resumed not in own:
            self._ends[resumed].num_resumed += 1
        for key in own:
            self._ends.setdefault(key, _End())
        self._ends[own[0]].replies.update(own[1:])
        spent = []
        for key in earlier:
            if key not in own and not self._ends[key].is_shared:
                replies = [reply for reply in self._ends[key].replies - {*own, resumed} if reply in self._ends]
                spent += [key, *(reply for reply in replies if not self._ends[reply].num_resumed)]
        for key in spent:
            self._ends.pop(key, None)
        while len(self._ends) > REMEMBERED_ENDS:
            self._ends.popitem(last=False)
        return spent
