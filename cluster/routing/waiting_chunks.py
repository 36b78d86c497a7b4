"""The room that a replica's waiting prompts will take in its cache. What several of them share counts once."""

from collections import Counter
from collections.abc import Hashable, Sequence

from memplane.kvpool.index.keys import Key


class WaitingChunks:
    def __init__(self, run_chunks: int) -> None:
        self._run_chunks = run_chunks
        self._runs: dict[Hashable, Sequence[Key]] = {}  # Each request's, by their last keys.
        self._uses: Counter[Key] = Counter()

    def __len__(self) -> int:
        """In whole runs."""
        return len(self._uses) * self._run_chunks

    def add(self, request: Hashable, keys: Sequence[Key]) -> None:
        self._runs[request] = runs = keys[self._run_chunks - 1 :: self._run_chunks]
        self._uses.update(runs)

    def remove(self, request: Hashable) -> None:
        for key in self._runs.pop(request, ()):
            if uses := self._uses.pop(key) - 1:
                self._uses[key] = uses
