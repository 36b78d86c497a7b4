"""Greedy streams of token ids, as the parts of `bench fleet` read them."""

import json
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import httpx


@dataclass
class Reading:
    """Of one stream. It fills as the tokens come."""

    sent_s: float = field(default_factory=time.monotonic)
    tokens: list[int] = field(default_factory=list)
    times_s: list[float] = field(default_factory=list)
    """Of each event that had tokens."""
    account: dict[str, Any] | None = None
    """The `memplane` field, which comes only at a good end."""

    @property
    def gaps_s(self) -> list[float]:
        return [later - earlier for earlier, later in pairwise(self.times_s)]


def new_client(url: str) -> httpx.AsyncClient:
    return httpx.AsyncClient(base_url=url, timeout=180, limits=httpx.Limits(max_connections=None), trust_env=False)


async def read(
    client: httpx.AsyncClient, prompt: Sequence[int], num_tokens: int, into: Reading, salt: str = "fleet"
) -> Reading:
    body = {"prompt": prompt, "max_tokens": num_tokens, "temperature": 0, "ignore_eos": True}
    body |= {"stream": True, "return_token_ids": True, "cache_salt": salt}
    try:
        async with client.stream("POST", "/v1/completions", json=body) as reply:
            async for line in reply.aiter_lines():
                if line.startswith("data: {"):
                    _note(json.loads(line.removeprefix("data: ")), into)
    except httpx.TransportError:
        into.account = None
    return into


def _note(event: dict[str, Any], reading: Reading) -> None:
    if tokens := [token for choice in event.get("choices", ()) for token in choice.get("token_ids") or ()]:
        reading.tokens += tokens
        reading.times_s.append(time.monotonic())
    reading.account = event.get("memplane")
