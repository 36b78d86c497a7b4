"""Turns a trace of block hashes into sessions, with prompts that share what the recorded ones did."""

import math
import random
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from memplane.benchmarks.conversations import Message
from memplane.benchmarks.data import BenchmarkError
from memplane.benchmarks.replay.from_text import TEMPLATE_TOKENS
from memplane.benchmarks.replay.workload import Session, Step, Workload
from memplane.benchmarks.traces import Request
from memplane.kvpool.index.keys import Key
from memplane.kvpool.policy.base import FinishedRequest

# Common tokenizers make one token of each.
_WORDS = """
time year people way day man thing life child world school state family group country problem hand part place case week
company system program question work number night point home water room mother area money story fact month right study
book eye job word business issue side kind head house service friend father power hour game line end member law car city
""".split()  # noqa: SIM905


class Blocks(NamedTuple):
    keys: Sequence[Key]
    num_blocks: float
    """The last may be half full."""
    words_each: float

    def messages(self) -> list[Message]:
        words: list[str] = []
        for index, key in enumerate(self.keys, 1):
            end = math.ceil(min(index, self.num_blocks) * self.words_each)
            words += random.Random(key).choices(_WORDS, k=end - len(words))
        return [{"role": "user", "content": " ".join(words)}]


def sessions_of(trace: list[Request], num_sessions: int, context: int | None) -> Workload:
    """A session is the requests that share their first two blocks, since many share a system prompt."""
    groups: dict[Key, list[Request]] = {}
    for request in trace:
        if (name := request.turn.keys[:2][-1]) in groups or len(groups) < num_sessions:
            groups.setdefault(name, []).append(request)
    longest = max(_length(turn) + turn.output_tokens for group in groups.values() for _, turn in group)
    if (scale := min(1.0, (context - TEMPLATE_TOKENS) / longest) if context else 1.0) <= 0:
        raise BenchmarkError(f"A context of {context} tokens has no room for a prompt. Use a model with a longer one.")
    return Workload([Session(str(n), list(_steps(group, scale))) for n, group in enumerate(groups.values())], scale)


def _length(turn: FinishedRequest) -> float:
    return (len(turn.keys) + turn.num_prompt_chunks) / 2 * turn.chunk_tokens


def _steps(group: list[Request], scale: float) -> Iterator[Step]:
    for number, ((time_s, turn), (last_s, last)) in enumerate(zip(group, [group[0], *group], strict=False)):
        prompt = Blocks(turn.keys, _length(turn) / turn.chunk_tokens, scale * turn.chunk_tokens)
        added = _length(turn) - _length(last)
        tool_share = max(1 - last.output_tokens / added, 0) if last.tool_call and added > 0 else 0
        yield Step(number, prompt, time_s, time_s - last_s, max(round(scale * turn.output_tokens), 1), tool_share)
