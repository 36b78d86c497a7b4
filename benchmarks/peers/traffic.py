"""What `bench peers` sends to each set-up, and what it records."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from memplane.benchmarks.data import BenchmarkError
from memplane.benchmarks.model_files import token_counter
from memplane.benchmarks.peers import rounds
from memplane.benchmarks.peers.setups import LMCACHE_DEFAULT_CHUNK_TOKENS, NUM_REPLICAS, Setup, Setups
from memplane.benchmarks.replay import figures, load
from memplane.benchmarks.replay.endpoint import Endpoint, discover
from memplane.benchmarks.replay.sender import Outcome
from memplane.benchmarks.replay.source import Source

NUM_SESSIONS = 20
NUM_HITS = 10
HIT_ROUNDS = 2
_SHOWN = ("ttft_mean_s", "ttft_p50_s", "ttft_p99_s", "inter_token_p50_s", "requests_per_s", "reuse_over_ceiling")


@dataclass
class Row:
    """What one set-up did."""

    sent: list[Outcome] = field(default_factory=list)
    """Every request, timed or not."""
    timed_rounds: list[list[Outcome]] = field(default_factory=list)
    hit_figures: figures.Figures = field(default_factory=dict)
    working_set_tokens: int | None = None
    """Of the lead-ins and one round."""

    def summary(self, num_rounds: int | None = None) -> figures.Figures:
        """Of its hits and its first `num_rounds` rounds: by default, all."""
        chosen = self.timed_rounds[:num_rounds]
        if not chosen:
            return self.hit_figures
        found = figures.summarise(rounds.end_to_end(chosen), figures.Objective())
        shown = {name: value for name, value in found.items() if name in _SHOWN}
        if len(chosen) > 1:
            durations_s = [rounds.duration_s(each) for each in chosen]
            shown["slowest_over_fastest_round"] = max(durations_s) / min(durations_s)
        return shown | self.hit_figures


class Traffic:
    def __init__(
        self,
        setups: Setups,
        conversations: Path | None,
        num_turns: int,
        num_rounds: int,
        progress: Callable[[str], None],
    ) -> None:
        self.num_rounds = num_rounds
        self._chunk_tokens = setups.chunk_tokens
        self._progress = progress
        source = Source(str(conversations.absolute()) if conversations else "mlperf", NUM_SESSIONS, num_turns)
        room = Endpoint((), context=setups.context - rounds.MARK_TOKENS)
        self.workload = source.fit(room, token_counter(setups.model.name))
        self.description = source.describe(self.workload)

    def run(self, setup: Setup) -> Row:
        """Starts the set-up, and has stopped it on return."""
        row = Row()
        self._progress(f"{setup.name}: starting")
        with setup.start() as urls:
            endpoint = discover(Endpoint(tuple(urls), chunk_tokens=self._chunk_tokens, is_sticky=setup.is_sticky))
            if setup.replays:
                self._replay(setup, endpoint, row)
            if setup.times_hits:
                self._time_hits(setup, endpoint, row)
        return row

    def _replay(self, setup: Setup, endpoint: Endpoint, row: Row) -> None:
        def plan(number: int) -> load.Plan:
            sessions = (rounds.in_round(session, number) for session in self.workload.sessions)
            return load.Plan(endpoint, dict(enumerate(sessions)), NUM_SESSIONS)

        lead_ins = self._send(setup, row, "lead-in", load.lead_ins(plan(0)))
        for number in range(1 if setup.recomputes else self.num_rounds):
            timed = self._send(setup, row, f"round {number + 1}", plan(number))
            row.timed_rounds.append(timed)
            self._progress(f"{setup.name}: {len(timed) / rounds.duration_s(timed):.2f} requests a second")
        row.working_set_tokens = figures.mark_ceilings(lead_ins + row.timed_rounds[0], endpoint.chunk_tokens)
        figures.mark_ceilings(row.sent, endpoint.chunk_tokens)

    def _time_hits(self, setup: Setup, endpoint: Endpoint, row: Row) -> None:
        """The same prompts for all. They go in a circle, so each has left the engine's cache when its turn comes."""
        sessions = list(enumerate(self.workload.sessions))[-NUM_HITS:]

        def plan(repeats: int, concurrency: int) -> load.Plan:
            steps = {index: (each, each.steps[-1:] * repeats) for index, each in sessions}
            return load.single_tokens(endpoint, steps, concurrency)

        self._send(setup, row, "store", plan(1, NUM_REPLICAS))
        sent = [each for _ in range(HIT_ROUNDS) for each in self._send(setup, row, "hit", plan(2, 1))]
        pairs = [(first, again) for first, again in zip(sent[::2], sent[1::2], strict=True) if _is_hit(first)]
        if pairs:
            row.hit_figures = {
                "hits": len(pairs),
                "hit_ttft_s": statistics.median(first.first_token_s for first, _ in pairs),
                "hit_load_s": statistics.median(first.first_token_s - again.first_token_s for first, again in pairs),
            }

    def _send(self, setup: Setup, row: Row, phase: str, plan: load.Plan) -> list[Outcome]:
        outcomes = load.run(plan, phase, lambda line: self._progress(f"{setup.name}, {line}"))
        for each in outcomes:
            if each.error:
                raise BenchmarkError(f"A request to {setup.name} failed with {each.error!r}. No ratio would be fair.")
        row.sent += outcomes
        return outcomes


def _is_hit(outcome: Outcome) -> bool:
    is_cached = (outcome.cached_tokens or 0) >= outcome.prompt_tokens - LMCACHE_DEFAULT_CHUNK_TOKENS
    return is_cached and (outcome.reused or {}).get("engine", 0) < outcome.prompt_tokens / 2
