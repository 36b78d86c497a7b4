"""Sends one step as a stream, and records what became of it."""

import json
import time
from dataclasses import dataclass, field
from typing import Any

import httpx

from memplane.benchmarks.replay.endpoint import CHAT_PATH, Endpoint
from memplane.benchmarks.replay.from_text import MAX_OUTPUT_TOKENS
from memplane.benchmarks.replay.score import score
from memplane.benchmarks.replay.workload import Session, Step
from memplane.kvpool.index.keys import KEY_BYTES, Key, KeyChain

TIERS = ("engine", "dram", "disk", "remote", "shared")
_OUTPUTS = ("content", "reasoning", "reasoning_content", "tool_calls")


@dataclass
class Outcome:
    """A row of the Parquet file, but for `keys`."""

    session: str
    turn: int
    sent_s: float
    """From the start of its phase."""
    tool_share: float = 0.0
    phase: str = "replay"
    generator: int = 0
    first_token_s: float = 0.0
    total_s: float = 0.0
    gaps_s: list[float] = field(default_factory=list)
    """Between the chunks that held output."""
    prompt_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int | None = None
    reused: dict[str, int] | None = None
    ceiling_tokens: int | None = None
    score: float | None = None
    error: str | None = None
    keys: list[Key] | None = None
    """Of the prompt's whole chunks, if the server showed its tokens."""


async def send(
    http: httpx.AsyncClient, endpoint: Endpoint, url: str, session: Session, step: Step, start_s: float, due_s: float
) -> Outcome:
    """Its times count from `due_s`, so that a generator that is late hides no wait."""
    body = endpoint.body(
        step.prompt.messages(), step.output_tokens or MAX_OUTPUT_TOKENS, is_exact=bool(step.output_tokens)
    )
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    body |= {"tools": session.tools} if session.tools else {}
    outcome = Outcome(session.name, step.number, due_s - start_s, step.tool_share)
    stream = _Stream(outcome)
    try:
        async with http.stream("POST", url + CHAT_PATH, content=json.dumps(body)) as reply:
            if not reply.is_success:
                outcome.error = f"{reply.status_code}: {(await reply.aread())[:300].decode(errors='replace')}"
                return outcome
            async for line in reply.aiter_lines():
                if line.startswith("data:") and (data := line[5:].strip()) != "[DONE]":
                    stream.take(json.loads(data), time.monotonic() - due_s)
        if not stream.is_finished:
            outcome.error = outcome.error or "The stream ended before the reply did."
        elif stream.prompt:
            chain = KeyChain(bytes(KEY_BYTES), endpoint.chunk_tokens, salt="")
            chain.extend(stream.prompt)
            outcome.keys = chain.keys
    except (httpx.HTTPError, ValueError, LookupError, TypeError, AttributeError, OverflowError) as error:
        outcome.error = repr(error)[:300]
    finally:
        outcome.total_s = time.monotonic() - due_s
    if step.recorded_calls and not step.output_tokens:
        outcome.score = score(step.recorded_calls, [{"function": each} for each in stream.calls.values()])
    return outcome


class _Stream:
    def __init__(self, outcome: Outcome) -> None:
        self.prompt: list[int] = []
        self.calls: dict[int, dict[str, str]] = {}
        self.is_finished = False
        self._outcome = outcome
        self._last_s = 0.0

    def take(self, chunk: dict[str, Any], now_s: float) -> None:
        outcome = self._outcome
        if chunk.get("error"):
            outcome.error = json.dumps(chunk["error"])[:300]
        self.prompt = chunk.get("prompt_token_ids") or self.prompt
        for choice in chunk.get("choices") or ():
            self._take_choice(choice, now_s)
        if usage := chunk.get("usage"):
            outcome.prompt_tokens, outcome.output_tokens = int(usage["prompt_tokens"]), int(usage["completion_tokens"])
            if (cached := (usage.get("prompt_tokens_details") or {}).get("cached_tokens")) is not None:
                outcome.cached_tokens = int(cached)
        if account := chunk.get("memplane"):
            outcome.reused = {tier: int(account["reused"][tier]) for tier in TIERS}

    def _take_choice(self, choice: dict[str, Any], now_s: float) -> None:
        outcome = self._outcome
        delta = choice.get("delta") or {}
        self.is_finished |= bool(choice.get("finish_reason"))
        if choice.get("token_ids") or any(map(delta.get, _OUTPUTS)) or (self.is_finished and not self._last_s):
            if self._last_s:
                outcome.gaps_s.append(now_s - self._last_s)
            outcome.first_token_s = outcome.first_token_s or now_s
            self._last_s = now_s
            outcome.output_tokens = len(outcome.gaps_s) + 1  # Until the server says.
        for part in delta.get("tool_calls") or ():
            call = self.calls.setdefault(part.get("index", 0), {"name": "", "arguments": ""})
            for name in call:
                call[name] += (part.get("function") or {}).get(name) or ""
