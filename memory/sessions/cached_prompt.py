"""What a conversation last put before the model, and where each token's KV was first computed.

A splice always reads from there, so keys are rotated once however many splices follow.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from pydantic import BaseModel

from memplane.memory.sessions.alignment import Alignment, MatchedRun

LEAST_RUN_TOKENS = 16  # Fewer are computed with the gap before them, which spares a request.
MAX_GAPS = 16


class Run(NamedTuple):
    """Tokens from `position` on, whose KV lies in a stash, or else in the ordinary chain of the `original` tokens."""

    position: int
    length: int
    stash: str | None
    stored_at: int
    computed_at: int

    @property
    def end(self) -> int:
        return self.position + self.length


class CachedPrompt(BaseModel):
    holds_for: str = ""
    """A digest of the model, the salt and the state of the memory under which its KV was made."""
    tokens: list[int] = []
    splices: list[int] = []
    """The numbers of the splices that were logged since."""
    lineage: str | None = None
    """Salts the KV that follows from a splice. None while it is exact; `original` and `runs` are then empty."""
    original: list[int] = []
    runs: list[Run] = []
    nodes: list[str] = []
    replica: str | None = None

    @property
    def is_behind(self) -> bool:
        """The conversation has been edited since."""
        return bool(self.splices) or not self.tokens

    def carry_over(self, alignment: Alignment) -> list[Run]:
        """The runs that the new prompt can take, in order, with gaps where it has other tokens."""
        old = self.runs if self.lineage else [Run(0, len(self.tokens), None, 0, 0)]
        runs: list[Run] = []
        num_gaps = 0
        for run in _project(old, [MatchedRun(0, 0, alignment.kept), *alignment.moved]):
            follows_gap = run.position > (runs[-1].end if runs else 0)
            if follows_gap and run.length < LEAST_RUN_TOKENS:
                continue
            if (num_gaps := num_gaps + follows_gap) > MAX_GAPS:
                break
            runs.append(run)
        return runs


def _project(runs: Sequence[Run], matches: Iterable[MatchedRun]) -> Iterable[Run]:
    for old, new, length in matches:
        for run in runs:
            if (first := max(run.position, old)) < (end := min(run.end, old + length)):
                skipped = first - run.position
                yield Run(first + new - old, end - first, run.stash, run.stored_at + skipped, run.computed_at + skipped)


def shortened(runs: Iterable[Run], end: int) -> list[Run]:
    return [run._replace(length=min(run.end, end) - run.position) for run in runs if run.position < end]


def is_exact(runs: Sequence[Run]) -> bool:
    return all(run.stash is None and run.position == run.computed_at == 0 for run in runs)
