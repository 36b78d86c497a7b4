"""The lifetime-aware policy: it ranks chunks by the hits that they are expected to earn for each second held.

It follows conversations through their keys, and remembers them after their chunks have gone. A turn's chunks fall
into parts that come back at different rates, and each part has a model of its own:

    | shared: others branch off at its end | own: the rest of the prompt | reply |
                                            \\ abandoned: what followed here before the prompt was edited
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from memplane.kvpool.index.keys import Key
from memplane.kvpool.policy.base import ChunkRun, FinishedRequest, LastUse
from memplane.kvpool.policy.reuse_model import MAX_WAITS, ReuseModel, Traits, Wait, age_bin

REMEMBERED_CHUNKS = 1 << 18  # At least these, and at most twice as many.
MIN_HITS_PER_WRITE = 0.15  # The price of wear: what a write must be expected to gain over what it displaces.


class _Part(Enum):
    SHARED = auto()
    OWN = auto()
    REPLY = auto()
    ABANDONED = auto()


@dataclass(slots=True, eq=False, kw_only=True)
class _Known(LastUse):
    part: _Part
    start: int
    end: int
    count: int
    """Of a shared part, how often others have branched off. Otherwise the turn's number."""
    gap_s: float | None
    """The usual time between its uses so far."""
    model: ReuseModel
    traits: Traits
    wait: Wait


class Lifetime:
    def __init__(self) -> None:
        self._models = {part: ReuseModel() for part in _Part}
        self._recent: dict[Key, _Known] = {}
        self._older: dict[Key, _Known] = {}
        self._num_turns = self._next_fit = 0

    def record(self, turn: FinishedRequest, now_s: float) -> list[ChunkRun]:
        num_known = bisect_left(turn.keys, True, key=lambda key: self._last_visit(key) is None)
        forks: dict[int, tuple[int, float | None]] = {}  # By where a shared part ends: its count and its gap.
        number = 1
        gap_s = None
        started_s = now_s - turn.duration_s
        for visit, end in self._met(turn.keys[:num_known]):
            diverges = end < visit.end and visit.part is not _Part.REPLY
            if 2 * (end - visit.start) < visit.end - visit.start:  # Most of it is still waiting.
                visit.start = end
                if diverges:
                    forks[end] = 1, None
                continue
            visit.model.end(visit.wait, started_s)
            new_gap_s = _blend(visit.gap_s, started_s - visit.used_s)
            if diverges:
                forks[end] = 1, new_gap_s
            if visit.part is not _Part.SHARED:
                number = max(number, visit.count + 1)
                gap_s = new_gap_s
            elif end == visit.end and (count := visit.count + (end == num_known)) > 1:
                forks[end] = count, new_gap_s
            if end < visit.end:
                self._abandon(visit, end)

        reply = _scale(turn.output_tokens, 2, 7), int(turn.tool_call)
        added = _scale(max(turn.num_prompt_chunks - num_known, 0) * turn.chunk_tokens >> 8, 1, 8)
        parts: list[tuple[_Part, int, int, float | None, Traits]]
        parts = [(_Part.SHARED, end, *forks[end], reply) for end in sorted(forks)]
        parts += [(_Part.OWN, turn.num_prompt_chunks, number, gap_s, (*reply, added))]
        parts += [(_Part.REPLY, len(turn.keys), number, gap_s, (*reply, added))]
        runs: list[ChunkRun] = []
        for part, end, count, gap_s, more_traits in parts:
            if end > (start := runs[-1].end if runs else 0):
                model = self._models[part]
                traits = (_scale(count - 1, 1, 6), 0 if gap_s is None else 1 + _scale(int(gap_s), 1, 12), *more_traits)
                wait = model.begin(traits, now_s)
                visit = _Known(
                    now_s,
                    part=part,
                    start=start,
                    end=end,
                    count=count,
                    gap_s=gap_s,
                    model=model,
                    traits=traits,
                    wait=wait,
                )
                self._recent.update(dict.fromkeys(turn.keys[start:end], visit))
                runs.append(ChunkRun(end, visit))
        self._forget_and_refit(now_s)
        return runs

    def worth(self, visit: LastUse, now_s: float) -> float:
        if visit.running:  # More chunks are about to follow it. If they never do, it fades.
            return 1 / max(now_s - visit.used_s, 1e-3)
        model, traits = self._model_of(visit)
        return model.worth(traits, now_s - visit.used_s)

    def is_worth_writing(self, visit: LastUse, rival: LastUse, now_s: float) -> bool:
        model, traits = self._model_of(visit)
        hits, held_s = model.forecast(traits)
        gains = (hits - self.worth(rival, now_s) * held_s)[age_bin(now_s - visit.used_s)]
        return bool(gains.max() >= MIN_HITS_PER_WRITE)

    def _model_of(self, visit: LastUse) -> tuple[ReuseModel, Traits | None]:
        return (visit.model, visit.traits) if isinstance(visit, _Known) else (self._models[_Part.OWN], None)

    def _last_visit(self, key: Key) -> _Known | None:
        return self._recent.get(key) or self._older.get(key)

    def _met(self, keys: Sequence[Key]) -> Iterator[tuple[_Known, int]]:
        """The earlier visits that cover `keys`, last first, each with the place where it stops doing so."""
        end = len(keys)
        while end and (visit := self._last_visit(keys[end - 1])):
            start = min(visit.start, end - 1)
            yield visit, end
            end = start

    def _abandon(self, visit: _Known, start: int) -> None:
        visit.part = _Part.ABANDONED
        visit.start = start
        visit.model = self._models[_Part.ABANDONED]
        visit.traits = visit.traits[:2]
        visit.wait = visit.model.begin(visit.traits, visit.used_s)

    def _forget_and_refit(self, now_s: float) -> None:
        if len(self._recent) > REMEMBERED_CHUNKS:
            self._older = self._recent
            self._recent = {}
        self._num_turns += 1
        if self._num_turns > self._next_fit:
            self._next_fit += 16 + min(self._num_turns, MAX_WAITS) // 64
            for model in self._models.values():
                model.fit(now_s)


def _scale(number: int, bits_per_step: int, most: int) -> int:
    return min(-(-number.bit_length() // bits_per_step), most)


def _blend(usual_s: float | None, latest_s: float) -> float:
    latest_s = max(latest_s, 0.1)
    return latest_s if usual_s is None else usual_s**0.75 * latest_s**0.25
