"""What one tenant sends to make trouble for the others. Each load returns the statuses that it got."""

import json
import os
import random
import signal
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import httpx

Load = Callable[[httpx.Client], Sequence[int]]
CHAT = "/v1/chat/completions"
ABANDONED = 499
BODY_BYTES = 30 << 20
_WORDS = ["red", "green", "blue", "river", "stone", "cloud", "seven", "table", "north", "bread", "glass", "horse"]


def words(count: int, seed: int) -> str:
    """A word is a token."""
    return " ".join(random.Random(seed).choices(_WORDS, k=count))


def chat(text: str, **fields: Any) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": text}], "max_tokens": 4} | fields


def under_schema(schema: dict[str, Any]) -> dict[str, Any]:
    return chat("Hi", response_format={"type": "json_schema", "json_schema": {"name": "s", "schema": schema}})


def _posting(path: str, *bodies: dict[str, Any] | bytes, patience_s: float = 600) -> Load:
    """All at once."""
    contents = [body if isinstance(body, bytes) else json.dumps(body).encode() for body in bodies]

    def load(http: httpx.Client) -> list[int]:
        def post(content: bytes) -> int:
            with suppress(httpx.ReadTimeout):
                headers = {"content-type": "application/json"}
                return http.post(path, content=content, headers=headers, timeout=patience_s).status_code
            return ABANDONED

        with ThreadPoolExecutor(len(contents)) as threads:
            return list(threads.map(post, contents))

    return load


def _filled(field: str, item: bytes) -> bytes:
    return b'{"%s":[%s]}' % (field.encode(), (item + b",") * (BODY_BYTES // (len(item) + 1)) + item)


def _letters(count: int) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": "a"}] * count, "max_tokens": 1}


def _properties(count: int) -> dict[str, Any]:
    return under_schema({"type": "object", "properties": {f"p{n}": {"type": "string"} for n in range(count)}})


def _drop_32(http: httpx.Client) -> list[int]:
    messages = [{"role": ("user", "assistant")[n % 2], "content": words(5, n)} for n in range(1000)]
    session = http.post("/v1/sessions", json={"messages": messages}).raise_for_status().json()["id"]
    drops = [{"op": "drop", "messages": [first, first + 2]} for first in range(0, 960, 30)]
    return [http.post(f"/v1/sessions/{session}/directives", json={"directives": drops, "warm": False}).status_code]


def _kill_worker(http: httpx.Client) -> list[int]:
    """It is a process of the cluster that the benchmark started."""
    (worker,) = http.get("/v1/cluster").json()["workers"]
    os.kill(worker["pid"], signal.SIGKILL)
    time.sleep(0.1)
    return [
        http.get("/v1/workflows").status_code,
        http.post("/v1/workflows", json={"template": "t", "task": "a"}).status_code,
    ]


def loads() -> dict[str, Load]:
    def upload(number: int) -> dict[str, Any]:
        return {"name": f"{number}.txt", "text": "\n\n".join(words(100, 1000 * number + n) for n in range(150))}

    streams = (chat(words(2500, n), stream=True, max_tokens=256, ignore_eos=True) for n in range(240))
    return {
        "headings": _posting("/v1/documents", {"name": "a.py", "text": "# x = 1  # old\n" * 24 + "x = 2"}),
        "streams": _posting(CHAT, *streams),
        "token_ids": _posting("/v1/completions", _filled("prompt", b"1")),
        "most_token_ids": _posting("/v1/completions", {"prompt": [1] * 2_000_000}),
        "metadata": _posting(CHAT, _filled("metadata", b"{}")),
        "messages": _posting(CHAT, _letters(100_000)),
        "most_messages": _posting(CHAT, _letters(10_000)),
        "long_text": _posting(CHAT, chat("word " * (BODY_BYTES // 5))),
        "uploads": _posting("/v1/documents", *map(upload, range(4))),
        "large_schema": _posting(CHAT, _properties(2000), patience_s=8),
        "largest_schema": _posting(CHAT, _properties(500)),
        "directives": _drop_32,
        "endless_schema": _posting(CHAT, under_schema({"$ref": "#"})),
        "dead_worker": _kill_worker,
    }
