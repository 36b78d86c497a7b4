"""What each gate scores, and with what share of full steps, on a real engine."""

import statistics
from collections.abc import Callable
from typing import NamedTuple

from memplane.benchmarks.on_demand.tasks import Lookup, is_found
from memplane.engine.on_demand.offline import OfflineEngine, OfflineReply, OfflineRequest
from memplane.engine.on_demand.steps import OnDemandParams, Steps

ANSWER_TOKENS = 32
_THRESHOLD_STEPS = {"lower": -0.007, "higher": 0.008, "highest": 0.03}

Ask = Callable[[Callable[[int], OnDemandParams | None]], "Score"]
"""Runs one set of tasks. Its argument gives each task's gate."""


class Score(NamedTuple):
    value: float
    """More is better."""
    share: float


def continuing(engine: OfflineEngine, passages: list[list[int]], num_scored: int) -> Ask:
    """The mean log-likelihood of each passage's end. The engine decodes it, and is made to take the true tokens."""

    def ask(gate: Callable[[int], OnDemandParams | None]) -> Score:
        sampling = {"logprobs": 0, "max_tokens": num_scored + 1}
        jobs = [
            OfflineRequest(
                tokens[: -num_scored - 1], gate(index), sampling | {"trace_decode_token_ids": tokens[-num_scored - 1 :]}
            )
            for index, tokens in enumerate(passages)
        ]
        replies = engine.run(jobs)
        return Score(statistics.fmean(value for reply in replies for value in reply.logprobs[1:]), share_of(replies))

    return ask


def looking_up(engine: OfflineEngine, tasks: list[Lookup]) -> Ask:
    def ask(gate: Callable[[int], OnDemandParams | None]) -> Score:
        sampling = {"max_tokens": ANSWER_TOKENS}
        replies = engine.run([OfflineRequest(task.prompt, gate(index), sampling) for index, task in enumerate(tasks)])
        found = [is_found(reply.text, task.answer) for reply, task in zip(replies, tasks, strict=True)]
        return Score(statistics.fmean(found), share_of(replies))

    return ask


def compare_gates(ask: Ask, threshold: float, progress: Callable[[str], None]) -> dict[str, Score]:
    scores: dict[str, Score] = {}

    def run(name: str, gate: Callable[[int], OnDemandParams | None]) -> None:
        scores[name] = ask(gate)
        progress(f"  {name}: {scores[name].value:.3f}, with {scores[name].share:.0%} of the steps full")

    run("full", lambda _: None)
    run("local", lambda _: OnDemandParams(forced_share=0, recalls=False))
    run("never_full", lambda _: OnDemandParams(forced_share=0))
    run("learned", lambda _: OnDemandParams())
    run("random", lambda index: OnDemandParams(forced_share=scores["learned"].share, seed=index))
    for name, step in _THRESHOLD_STEPS.items():
        run(name, lambda _, step=step: OnDemandParams(threshold + step))  # type: ignore[misc]
    return scores


def share_of(replies: list[OfflineReply]) -> float:
    return Steps.total(reply.steps for reply in replies if reply.steps).full_step_share
