"""A closed-loop client on bare asyncio streams. It shares the servers' cores, so it parses only a reply's end."""

import asyncio
import json
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from memplane.benchmarks.conversations import Message
from memplane.benchmarks.data import BenchmarkError
from memplane.benchmarks.overhead.protocols import CHAT, Json, Protocol

REPLY_DEADLINE_S = 120.0
_EVENT = b"data: "


class Target(NamedTuple):
    ports: Sequence[int]
    """Of equal servers on loopback. Each of a load's clients keeps to one."""
    model: str
    key: str


@dataclass(frozen=True, kw_only=True)
class Load:
    prompt: Callable[[int], list[Message]]
    """Given the request's number."""
    max_tokens: int
    concurrency: int
    num_requests: int | None = None
    duration_s: float = math.inf
    """After this no request begins, and those under way finish."""
    protocol: Protocol = CHAT
    is_streamed: bool = True


class Reply(NamedTuple):
    first_token_s: float
    """To a stream's first event, or to all of a whole reply."""
    num_tokens: int


def run_load(target: Target, load: Load) -> list[Reply]:
    """Raises BenchmarkError as soon as a request fails."""
    replies: list[Reply] = []
    num_begun = 0
    deadline_s = time.monotonic() + load.duration_s

    async def keep_sending(port: int) -> None:
        nonlocal num_begun
        while num_begun != load.num_requests and time.monotonic() < deadline_s:
            request = _encode(target, port, load, num_begun)
            num_begun += 1
            replies.append(await _send(port, request, load))

    async def run_clients() -> None:
        ports = (target.ports[client % len(target.ports)] for client in range(load.concurrency))
        await asyncio.gather(*map(keep_sending, ports))

    asyncio.run(run_clients())
    return replies


def _encode(target: Target, port: int, load: Load, number: int) -> bytes:
    fields = load.protocol.fields(load.prompt(number), load.max_tokens)
    body = json.dumps({"model": target.model, "temperature": 0, "stream": load.is_streamed, **fields})
    lines = (
        f"POST {load.protocol.path} HTTP/1.1",
        f"Host: 127.0.0.1:{port}",
        f"Authorization: Bearer {target.key}",
        "Connection: close",
        "Content-Type: application/json",
        f"Content-Length: {len(body)}",
        "",
        body,
    )
    return "\r\n".join(lines).encode("ascii")


async def _send(port: int, request: bytes, load: Load) -> Reply:
    try:
        async with asyncio.timeout(REPLY_DEADLINE_S):
            first_token_s, response = await _exchange(port, request, is_streamed=load.is_streamed)
    except OSError as error:
        raise BenchmarkError(f"{load.protocol.path} did not answer ({error!r}). No ratio would be fair.") from None
    try:
        num_tokens = _num_generated(response, load)
    except (ValueError, LookupError, TypeError, AttributeError):
        num_tokens = None
    if not num_tokens:
        status = response.partition(b"\r\n")[0].decode(errors="replace")
        raise BenchmarkError(
            f"A request to {load.protocol.path} failed: {status!r}, ending in {response[-300:]!r}. "
            "No ratio would be fair."
        )
    return Reply(first_token_s, num_tokens)


async def _exchange(port: int, request: bytes, *, is_streamed: bool) -> tuple[float, bytes]:
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        sent_s = time.perf_counter()
        writer.write(request)
        start = await reader.readuntil(_EVENT) if is_streamed else await reader.read()
        first_token_s = time.perf_counter() - sent_s
        return first_token_s, start + await reader.read()
    except asyncio.IncompleteReadError as no_event:
        return math.nan, no_event.partial
    finally:
        writer.close()


def _num_generated(response: bytes, load: Load) -> int | None:
    head, _, body = response.partition(b"\r\n\r\n")
    if head.split()[1] != b"200":
        return None
    if b"transfer-encoding: chunked" in head.lower():
        body = _join_chunks(body)
    for part in _events_from_the_end(body) if load.is_streamed else [json.loads(body)]:
        if part.get("error"):
            return None
        num_tokens = load.protocol.num_generated(part, load.max_tokens)
        if num_tokens is not None:
            return num_tokens
    return None


def _join_chunks(body: bytes) -> bytes:
    """Raises ValueError if the last chunk is missing."""
    chunks: list[bytes] = []
    position = 0
    while True:
        line_end = body.index(b"\r\n", position)
        size = int(body[position:line_end], 16)
        if not size:
            return b"".join(chunks)
        start = line_end + 2
        chunks.append(body[start : start + size])
        position = start + size + 2


def _events_from_the_end(body: bytes) -> Iterator[Json]:
    for line in reversed(body.splitlines()):
        if line.startswith(_EVENT) and line != _EVENT + b"[DONE]":
            yield json.loads(line.removeprefix(_EVENT))
