"""Times one streamed chat request to an OpenAI-compatible server."""

import json
import time
from dataclasses import dataclass
from typing import Any

import httpx

from memplane.benchmarks.data import BenchmarkError


@dataclass
class Timed:
    first_token_s: float
    total_s: float
    token_ids: list[int]
    last_chunk: dict[str, Any]


def time_chat(client: httpx.Client, url: str, body: dict[str, Any]) -> Timed:
    body = body | {"stream": True, "stream_options": {"include_usage": True}, "return_token_ids": True}
    first_token_s = 0.0
    token_ids = []
    chunk = {}
    started_s = time.perf_counter()
    with client.stream("POST", f"{url}/v1/chat/completions", json=body) as reply:
        if reply.is_error:
            raise BenchmarkError(f"{url} refused a request: {reply.read().decode()}")
        for line in reply.iter_lines():
            if line.startswith("data: {"):
                chunk = json.loads(line.removeprefix("data: "))
                if "error" in chunk:
                    raise BenchmarkError(f"{url} failed a request: {chunk['error']['message']}")
                token_ids += [token for choice in chunk["choices"] for token in choice.get("token_ids") or ()]
                if token_ids and not first_token_s:
                    first_token_s = time.perf_counter() - started_s
    return Timed(first_token_s, time.perf_counter() - started_s, token_ids, chunk)
