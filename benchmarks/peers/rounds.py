"""Repeats the timed turns at the same cost, without computing the conversations before them again."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from memplane.benchmarks.conversations import Message
from memplane.benchmarks.replay.sender import Outcome
from memplane.benchmarks.replay.workload import Prompt, Session

MARK_TOKENS = 4
"""The most that a round adds to a prompt."""


class _MarkedPrompt(NamedTuple):
    prompt: Prompt
    message_index: int
    mark: str

    def messages(self) -> list[Message]:
        messages = list(self.prompt.messages())
        message = messages[self.message_index]
        messages[self.message_index] = message | {"content": self.mark + (message.get("content") or "")}
        return messages


def in_round(session: Session, number: int) -> Session:
    """Round 0 is as recorded. A later one shares the lead-in with the others, and differs from there on."""
    if not number:
        return session
    first_new = len(session.lead_in.prompt.messages()) if session.lead_in else 0
    steps = [step._replace(prompt=_MarkedPrompt(step.prompt, first_new, f"{number} ")) for step in session.steps]
    return replace(session, steps=steps)


def duration_s(outcomes: Sequence[Outcome]) -> float:
    return max(each.sent_s + each.total_s for each in outcomes)


def end_to_end(rounds: Sequence[Sequence[Outcome]]) -> list[Outcome]:
    """As if each round had begun when the one before it ended."""
    joined = []
    start_s = 0.0
    for outcomes in rounds:
        joined += [replace(each, sent_s=start_s + each.sent_s) for each in outcomes]
        start_s += duration_s(outcomes)
    return joined
