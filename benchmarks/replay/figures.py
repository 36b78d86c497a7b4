"""A replay's figures, from its outcomes. A figure that the server gave no means to know is left out."""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import numpy as np

from memplane.benchmarks.data import BenchmarkError
from memplane.benchmarks.replay.sender import TIERS, Outcome
from memplane.kvpool.index.keys import Key

Figures = dict[str, float]


class Objective(NamedTuple):
    """What a request must meet to count as goodput."""

    first_token_s: float = 2.0
    token_s: float = 0.2
    """The mean, after the first."""

    def is_met(self, outcome: Outcome) -> bool:
        later_s = self.token_s * (outcome.output_tokens - 1)
        return outcome.first_token_s <= self.first_token_s and sum(outcome.gaps_s) <= max(later_s, 0)


def mark_ceilings(outcomes: Iterable[Outcome], chunk_tokens: int) -> int:
    """A ceiling is the whole chunks that a prompt shares with any sent before it. Returns the distinct tokens."""
    seen: set[Key] = set()
    for each in outcomes:
        if each.keys is not None:
            shared = sum(1 for _ in itertools.takewhile(seen.__contains__, each.keys))
            each.ceiling_tokens = chunk_tokens * min(shared, (each.prompt_tokens - 1) // chunk_tokens)
            seen.update(each.keys[shared:])
    return len(seen) * chunk_tokens


def summarise(outcomes: Sequence[Outcome], objective: Objective) -> Figures:
    if not (done := [each for each in outcomes if not each.error]):
        raise BenchmarkError(f"Every request failed. The first: {outcomes[0].error!r}. Check --context and the server.")
    duration_s = max(each.sent_s + each.total_s for each in outcomes)
    sessions = by_session(done)
    broken = {each.session for each in outcomes if each.error}
    spans_s = [
        max(each.sent_s + each.total_s for each in turns) - turns[0].sent_s
        for name, turns in sessions.items()
        if name not in broken
    ]
    scores = [each.score for each in outcomes if each.score is not None]
    return {
        "requests": len(outcomes),
        "failed": len(outcomes) - len(done),
        "duration_s": duration_s,
        "requests_per_s": len(done) / duration_s,
        "goodput_per_s": sum(map(objective.is_met, done)) / duration_s,
        "output_tokens_per_s": sum(each.output_tokens for each in done) / duration_s,
        **_spread("ttft", [each.first_token_s for each in done]),
        **_spread("inter_token", [gap_s for each in done for gap_s in each.gaps_s]),
        **_spread("session", spans_s),
        **reuse(done),
        **_growth(sessions.values()),
        **({"tool_call_score": statistics.mean(scores)} if scores else {}),
    }


def reuse(outcomes: Sequence[Outcome]) -> Figures:
    figures: Figures = {}
    if not (total := sum(each.prompt_tokens for each in outcomes)):
        return figures
    cached, ceiling = (
        sum(getattr(each, name) or 0 for each in outcomes) for name in ("cached_tokens", "ceiling_tokens")
    )
    figures["mean_prompt_tokens"] = total / len(outcomes)
    if any(each.cached_tokens is not None for each in outcomes):
        figures["reuse"] = cached / total
    if all(each.ceiling_tokens is not None for each in outcomes):
        figures["ceiling"] = ceiling / total
        if ceiling and "reuse" in figures:
            figures["reuse_over_ceiling"] = cached / ceiling
    if accounts := [each.reused for each in outcomes if each.reused]:
        figures |= {f"reuse_{tier}": sum(each[tier] for each in accounts) / total for tier in TIERS}
    return figures


def on_return(name: str, outcomes: Sequence[Outcome]) -> Figures:
    """For sessions that come back."""
    if not (done := [each for each in outcomes if not each.error]):
        return {}
    shares = {f"{name}_reuse": share for key, share in reuse(done).items() if key == "reuse"}
    return {f"{name}_ttft_s": statistics.median(each.first_token_s for each in done)} | shares


def by_session(outcomes: Iterable[Outcome]) -> dict[str, list[Outcome]]:
    sessions = defaultdict(list)
    for each in outcomes:
        sessions[each.session].append(each)
    return sessions


def rows(outcomes: Iterable[Outcome], **columns: str) -> list[dict[str, Any]]:
    listed = (asdict(replace(each, keys=None)) for each in outcomes)
    return [columns | {name: value for name, value in row.items() if name != "keys"} for row in listed]


def _spread(name: str, times_s: list[float]) -> Figures:
    if not times_s:
        return {}
    percentiles = {f"{name}_p{rank}_s": float(np.percentile(times_s, rank)) for rank in (50, 90, 99)}
    return {f"{name}_mean_s": float(np.mean(times_s))} | percentiles


def _growth(sessions: Iterable[list[Outcome]]) -> Figures:
    added = [
        (max(after.prompt_tokens - before.prompt_tokens, 0), after.tool_share)
        for turns in sessions
        for before, after in itertools.pairwise(turns)
        if after.turn == before.turn + 1
    ]
    if not (total := sum(size for size, _ in added)):
        return {}
    from_tools = sum(size * share for size, share in added)
    return {"growth_tokens_per_turn": total / len(added)} | (
        {"growth_from_tools": from_tools / total} if from_tools else {}
    )
