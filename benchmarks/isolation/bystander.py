"""The other tenant. It streams without a pause, and makes small requests beside that."""

import itertools
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx

from memplane.benchmarks.data import BenchmarkError
from memplane.benchmarks.isolation.loads import CHAT, chat, under_schema, words

STREAM_TOKENS = 256
PAUSE_S = 0.25
Probe = Callable[[httpx.Client, int], Iterator[None]]
"""It yields whenever an answer, or a part of one, arrives."""
_numbers = itertools.count()


def _stream(http: httpx.Client, number: int) -> Iterator[None]:
    body = chat(words(20, number), stream=True, max_tokens=STREAM_TOKENS, ignore_eos=True)
    with http.stream("POST", CHAT, json=body) as reply:
        for line in reply.raise_for_status().iter_lines():
            if line.startswith(('data: {"error"', "event: error")):
                raise BenchmarkError(f"The bystander's stream failed: {line}")
            yield


def _first_token(http: httpx.Client, number: int) -> Iterator[None]:
    http.post(CHAT, json=chat(words(20, number), max_tokens=1)).raise_for_status()
    yield


def _readiness(http: httpx.Client, number: int) -> Iterator[None]:
    http.get("/readyz").raise_for_status()
    yield


def _note(http: httpx.Client, number: int) -> Iterator[None]:
    http.post("/v1/capsules", json={"text": words(10, number)}).raise_for_status()
    yield


def _structured(http: httpx.Client, number: int) -> Iterator[None]:
    """Each schema is new, so its grammar must be compiled."""
    http.post(CHAT, json=under_schema({"enum": [f"choice {number}"]})).raise_for_status()
    yield


PROBES: dict[str, Probe] = {
    "stream": _stream,
    "first_token": _first_token,
    "readiness": _readiness,
    "note": _note,
    "structured": _structured,
}


@contextmanager
def watching(http: httpx.Client) -> Iterator[dict[str, float]]:
    """Fills in each probe's longest wait. A stream's waits include that for its first token."""
    longest_s = dict.fromkeys(PROBES, 0.0)
    stop = threading.Event()

    def repeat(name: str) -> None:
        while True:
            since_s = time.perf_counter()
            for _ in PROBES[name](http, next(_numbers)):
                now_s = time.perf_counter()
                longest_s[name] = max(longest_s[name], now_s - since_s)
                since_s = now_s
            if stop.wait(0 if name == "stream" else PAUSE_S):
                return

    with ThreadPoolExecutor(len(PROBES)) as threads:
        running = [threads.submit(repeat, name) for name in PROBES]
        try:
            yield longest_s
        finally:
            stop.set()
    try:
        for each in running:
            each.result()
    except httpx.HTTPError as error:
        raise BenchmarkError(f"A request of the bystander failed: {error}") from None
