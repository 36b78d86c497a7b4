"""What a replay sends: sessions, each a list of requests."""

import bisect
import random
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

from memplane.benchmarks.conversations import Message


class Prompt(Protocol):
    """Built when it is sent, so that a session's memory does not grow as the square of its length."""

    def messages(self) -> list[Message]: ...


class Step(NamedTuple):
    number: int
    """Within its session."""
    prompt: Prompt
    at_s: float
    """When it was recorded."""
    delay_s: float
    """After the reply before it."""
    output_tokens: int | None
    """None lets the model stop where it will."""
    tool_share: float = 0.0
    """Of what it adds to the prompt before it, how much a tool wrote."""
    recorded_calls: list[Any] | None = None


@dataclass
class Session:
    name: str
    steps: list[Step]
    tools: list[Any] = field(default_factory=list)
    lead_in: Step | None = None
    """The last of the steps that are skipped. It is sent beforehand, and is not timed."""


class Workload(NamedTuple):
    sessions: list[Session]
    scale: float
    """Lengths, over those recorded."""


def excerpt(sessions: list[Session], num_turns: int | None) -> list[Session]:
    """Consecutive turns of each. They begin at places spread evenly through the sessions' lives."""
    if num_turns is None:
        return sessions
    cut = []
    for index, session in enumerate(sessions):
        first = round(max(len(session.steps) - num_turns, 0) * (index + 0.5) / len(sessions))
        skipped_s = session.steps[first].at_s - session.steps[0].at_s
        steps = [step._replace(at_s=step.at_s - skipped_s) for step in session.steps[first : first + num_turns]]
        cut.append(replace(session, steps=steps, lead_in=session.steps[first - 1] if first else None))
    return cut


def staggered(sessions: list[Session]) -> list[Session]:
    """For those with no recorded start: each begins at random, within the length of an average one."""
    rng = random.Random(0)
    span_s = max(sum(each.steps[-1].at_s - each.steps[0].at_s for each in sessions) / len(sessions), 1)
    return [
        replace(each, steps=[step._replace(at_s=start_s + step.at_s) for step in each.steps])
        for each, start_s in zip(sessions, (rng.uniform(0, span_s) for _ in sessions), strict=True)
    ]


def at_rate(sessions: list[Session], per_s: float) -> list[Session]:
    """The same timetable, from 0, stretched to that mean rate."""
    times_s = sorted(step.at_s for session in sessions for step in session.steps)
    first_s = times_s[0]
    last_s = times_s[-1]
    stretch = bisect.bisect_left(times_s, last_s) / per_s / max(last_s - first_s, 1e-9)
    return [
        replace(each, steps=[step._replace(at_s=(step.at_s - first_s) * stretch) for step in each.steps])
        for each in sessions
    ]
