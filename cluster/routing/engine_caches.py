"""What each engine's own prefix cache is likely to hold: the latest prompts that were sent to it, as many as fit."""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Sequence

from memplane.kvpool.events.view import Holders
from memplane.kvpool.index.keys import Key


class EngineCaches:
    def __init__(self, run_chunks: int) -> None:
        self.holders: Holders[str] = Holders()
        self._run_chunks = run_chunks
        self._runs: dict[str, OrderedDict[Key, int]] = defaultdict(OrderedDict)  # Lengths by last key, oldest first.
        self._num_chunks: Counter[str] = Counter()

    def note(self, replica: str, keys: Sequence[Key], capacity_chunks: int) -> None:
        runs = self._runs[replica]
        added = []
        end = len(keys)
        while end:  # As in vLLM, tails leave before heads.
            start = (end - 1) // self._run_chunks * self._run_chunks
            if (key := keys[end - 1]) in runs:
                runs.move_to_end(key)
            else:
                runs[key] = end - start
                self._num_chunks[replica] += end - start
                added.append(key)
            end = start
        self.holders.add(replica, added)
        removed = []
        while self._num_chunks[replica] > capacity_chunks:
            key, length = runs.popitem(last=False)
            self._num_chunks[replica] -= length
            removed.append(key)
        self.holders.remove(replica, removed)

    def forget(self, replica: str) -> None:
        self.holders.forget(replica, self._runs.pop(replica, ()))
        del self._num_chunks[replica]
