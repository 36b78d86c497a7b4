"""What an ingress counts of its model requests."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from urllib.parse import quote

import numpy as np
from prometheus_client import Counter, Gauge, Histogram

from memplane.cluster.serving.model_call import ServedPrompt
from memplane.engine.reuse import MissCause, Reused
from memplane.kvpool.index.keys import KEY_BYTES, Key
from memplane.wire.metrics import observe

REMEMBERED_CHUNKS = 1 << 21
MAX_IGNORED = 16
MAX_IGNORED_SERIES = 100
_FIRST_S = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120)
_GAP_S = (0.0025, 0.005, 0.01, 0.02, 0.04, 0.08, 0.16, 0.32, 0.64, 1.28, 2.56)

_REQUESTS = Counter(
    "memplane_requests",
    "Model requests that have ended. `status` is the HTTP status, or `cancelled` if the client left.",
    ["model", "status"],
)
_TIME = Counter(
    "memplane_request_seconds",
    "The time that ended requests took. `phase` is `queue`, `load`, `prefill` or `decode`.",
    ["model", "phase"],
)
_FIRST = Histogram(
    "memplane_time_to_first_token_seconds",
    "The time from a request's arrival to its first token.",
    ["model"],
    buckets=_FIRST_S,
)
_GAP = Histogram(
    "memplane_inter_token_seconds",
    "The time between a reply's tokens. Tokens that arrive together count once, with their mean gap.",
    ["model"],
    buckets=_GAP_S,
)
_PROMPT = Counter("memplane_prompt_tokens", "Prompt tokens, whether reused or computed.", ["model"])
_REUSED = Counter(
    "memplane_reused_tokens",
    "Prompt tokens whose KV was reused. `tier` is `engine`, `dram`, `disk`, `remote` or `shared`.",
    ["model", "tier"],
)
_ATTAINABLE = Counter(
    "memplane_attainable_tokens",
    "Prompt tokens that a cache without limit would have reused. This is a lower bound, since each ingress "
    "remembers only about two million chunks, of the prompts that it saw itself.",
    ["model"],
)
_MISSES = Counter(
    "memplane_misses",
    "Prompts, by why their reuse stopped. `cause` is the `memplane.miss.cause` of the reply.",
    ["model", "cause"],
)
_IGNORED = Counter(
    "memplane_ignored_fields",
    f"Fields of model requests that had no effect. After {MAX_IGNORED_SERIES} names, `field` is `other`.",
    ["field"],
)
_IGNORED_NAMES: set[str] = set()
_MOVES = Counter(
    "memplane_moves",
    "Prompts that moved to another replica in mid-reply. `cause` says whether the first `failed` or was `drained`.",
    ["model", "cause"],
)
_QUEUED = Gauge(
    "memplane_queued_prompts", "Prompts that wait in an ingress for a replica, held turns included.", ["model"]
)


class SeenChunks:
    """A table of fixed size. A key speaks for all before it, so one that is overwritten seldom matters."""

    def __init__(self) -> None:
        self._table = np.full(REMEMBERED_CHUNKS, 1, np.uint64)

    def add(self, keys: Sequence[Key]) -> int:
        """How many of them, from the first, had been added before."""
        if not keys:
            return 0
        places, marks = np.frombuffer(b"".join(keys), np.uint64).reshape(-1, KEY_BYTES // 8).T
        places = places % REMEMBERED_CHUNKS
        known = np.flatnonzero(self._table[places] == marks)
        self._table[places] = marks
        return int(known[-1]) + 1 if len(known) else 0


class ModelMetrics:
    def __init__(self, model: str, count_queued: Callable[[], int]) -> None:
        self.gaps = _GAP.labels(model)
        self._seen = SeenChunks()
        self._first = _FIRST.labels(model)
        self._prompt = _PROMPT.labels(model)
        self._attainable = _ATTAINABLE.labels(model)
        _QUEUED.labels(model).set_function(count_queued)
        # A series that is born at its first event hides that event from `rate`.
        self._reused = {tier: _REUSED.labels(model, tier) for tier in Reused.model_fields}
        self._misses = {cause: _MISSES.labels(model, cause) for cause in MissCause}
        self.moves = {cause: _MOVES.labels(model, cause) for cause in ("failed", "drained")}
        for status in (200, 429, 500, 503):
            _REQUESTS.labels(model, status)

    def note_first_token(self, served: ServedPrompt, chunk_tokens: int, began_s: float) -> int:
        """Returns how many tokens it could have reused."""
        num_chunks = min(self._seen.add(served.chunk_keys()), (served.prompt_tokens - 1) // chunk_tokens)
        attainable = max(num_chunks * chunk_tokens, served.report.reused.total)
        observe(self._first, served.first_token_s - began_s)
        self._prompt.inc(served.prompt_tokens)
        self._attainable.inc(attainable)
        self._misses[served.report.miss.cause].inc()
        for tier, count in served.report.reused:
            if count:
                self._reused[tier].inc(count)
        return attainable


class TokenTimer:
    """Of one reply. Tokens that arrive together count once, with their mean gap."""

    def __init__(self, meter: ModelMetrics) -> None:
        self._gaps = meter.gaps
        self._last_s = 0.0
        self._num_counted = 0

    def start(self, now_s: float) -> None:
        """At its first token, which is also in its first output."""
        self._last_s = now_s
        self._num_counted = 1

    def note(self, num_tokens: int) -> None:
        now_s = time.monotonic()
        num_tokens -= self._num_counted
        if self._last_s and num_tokens > 0:
            observe(self._gaps, (now_s - self._last_s) / num_tokens)
        self._last_s = now_s
        self._num_counted = 0


def note_ignored(fields: Iterable[str]) -> list[str]:
    """Returns the first few, spelt so that a header can hold them."""
    names = [quote(field[:64], safe="", errors="replace") for field in islice(dict.fromkeys(fields), MAX_IGNORED)]
    for name in names:
        if len(_IGNORED_NAMES) < MAX_IGNORED_SERIES:
            _IGNORED_NAMES.add(name)
        _IGNORED.labels(name if name in _IGNORED_NAMES else "other").inc()
    return names


def note_end(model: str, status: int | None, times_s: Mapping[str, float]) -> None:
    _REQUESTS.labels(model, status or "cancelled").inc()
    for phase, time_s in times_s.items():
        _TIME.labels(model, phase).inc(max(time_s, 0))
