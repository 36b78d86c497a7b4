"""`bench replay`: recorded agent traffic against one server.

It takes consecutive turns of each session, from places spread through the sessions' lives. The turn before those is
sent beforehand, and is not timed. In a closed loop, each session waits its recorded delays, up to 10 s. In an open
loop, the recorded timetable is stretched to the rate.

If every conversation leaves 1,024 tokens of the context free, the model gets the tools and that many tokens. Otherwise
calls become plain text, and each reply is as long as the recorded one. A cluster that it starts without a configuration
on another Ray cluster has no disk.

The figures:
- `ttft_*`, `inter_token_*`, `session_*`: mean and percentiles. Times count from when a request was due, and a session's
  includes its delays.
- `reuse`, `reuse_TIER`, `ceiling`: shares of prompt tokens. The ceiling is the whole chunks that each prompt shares
  with any sent before it. On a server given by URL, a chunk is taken as 16 tokens.
- `resume_*`, `restart_*`: the last prompts of the five sessions idle longest, sent again; and again after a restart, if
  the pool has a disk.
- `growth_tokens_per_turn`, `growth_from_tools`: how fast contexts grow, and the share of that which tools wrote.
- `correction_receipt_s`, `correction_takes_hold_s`: from correcting a capsule to its receipt, and to the first token of
  a reply that quotes the new version.
- `tool_call_score`, only when the model gets the tools: the programs that the model's commands run, against the
  recorded ones, as intersection over union. It is after the manner of MLPerf's, and is no MLPerf result.

A server given by URL gets no restart and no correction, and a figure that it gives no means to know is left out.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from memplane.benchmarks.replay import figures, load, plots
from memplane.benchmarks.replay.endpoint import Endpoint
from memplane.benchmarks.replay.from_text import Count
from memplane.benchmarks.replay.source import Source
from memplane.benchmarks.replay.workload import at_rate
from memplane.benchmarks.result import Result, bars

NUM_RETURNS = 5


class Pace(NamedTuple):
    concurrency: int
    rate: float | None
    """Requests a second. It opens the loop."""
    objective: figures.Objective


@dataclass
class Replay:
    source: Source
    pace: Pace
    progress: Callable[[str], None]

    def run(self, endpoint: Endpoint, count: Count | None, generate: load.Generate = load.generate) -> None:
        self._workload = self.source.fit(endpoint, count)
        rate = self.pace.rate
        self.progress(self.source.describe(self._workload))
        sessions = at_rate(self._workload.sessions, rate) if rate else self._workload.sessions
        self._plan = load.Plan(endpoint, dict(enumerate(sessions)), None if rate else self.pace.concurrency)
        self._outcomes = load.run(load.lead_ins(self._plan), "lead-in", self.progress)
        self._timed = load.run(self._plan, "replay", self.progress, generate)
        self._outcomes += self._timed
        num_distinct = figures.mark_ceilings(self._outcomes, endpoint.chunk_tokens)
        self.figures = {"length_scale": self._workload.scale} | figures.summarise(self._timed, self.pace.objective)
        self.figures |= {"working_set_tokens": num_distinct} if num_distinct else {}
        if failed := next((each for each in self._timed if each.error), None):
            self.progress(f"Warning: {self.figures['failed']} requests failed. The first: {failed.error!r}")
        ends_s = sorted({each.session: each.sent_s + each.total_s for each in self._timed}.values())[:NUM_RETURNS]
        self.figures["resume_idle_s"] = self.figures["duration_s"] - ends_s[len(ends_s) // 2]
        self.come_back("resume")

    def come_back(self, name: str) -> None:
        outcomes = load.run(load.returns(self._plan, self._timed, NUM_RETURNS), name, self.progress)
        self._outcomes += outcomes
        self.figures |= figures.on_return(name, outcomes)

    def result(self, server: str) -> Result:
        endpoint = self._plan.endpoint
        first_token_s, token_s = self.pace.objective
        loop = (
            f"Open loop, at {self.pace.rate:g} requests a second"
            if self.pace.rate
            else f"Closed loop, {self.pace.concurrency} sessions at once, with delays of up to {load.MAX_DELAY_S:.0f} s"
        )
        method = (
            f"{endpoint.model} on {server}. {self.source.describe(self._workload)} {loop}, from "
            f"{len({each.generator for each in self._timed})} load generator(s). Goodput counts requests with a first "
            f"token within {first_token_s:g} s and later ones within {token_s:g} s on average. The ceiling is what "
            f"each prompt shares with those sent before it, in whole chunks of {endpoint.chunk_tokens} tokens."
        )
        if not endpoint.knows_vllm_fields:
            method += " The server refused vLLM's fields, so replies may be shorter, and its cache may have been warm."
        done = [each for each in self._timed if not each.error]
        times_s = {
            "to the first token": [each.first_token_s for each in done],
            "between tokens": [gap_s for each in done for gap_s in each.gaps_s],
        }
        details = [plots.timeline(done), plots.growth(done)]
        shares = {name: share for name, share in self.figures.items() if name.startswith(("reuse", "ceiling"))}
        if shares.pop("reuse_over_ceiling", None) is not None:
            details.append(bars(shares, "share of prompt tokens"))
        draw = plots.distributions(times_s, "seconds")
        return Result("replay", method, self.figures, draw, details=details, requests=figures.rows(self._outcomes))
