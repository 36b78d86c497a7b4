"""Threads that are shared out by tenant, so that one's backlog never stands before another's work."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from memplane.wire.errors import ApiError

T = TypeVar("T")
MAX_THREADS = 32
TENANT: ContextVar[str | None] = ContextVar("tenant", default=None)
"""For whom the current task works. The cluster's own work counts as one more tenant's."""


@dataclass
class _Line:
    waiting: deque[tuple[Future[Any], Callable[[], Any]]] = field(default_factory=deque)
    num_threads: int = 0


class FairThreads(ThreadPoolExecutor):
    def __init__(self, name: str, threads_each: int, max_waiting: int | None = None) -> None:
        """Past `max_waiting` of a tenant's calls, `submit` raises ApiError."""
        super().__init__(max(MAX_THREADS, 2 * threads_each), f"memplane-{name}")
        self._threads_each = threads_each
        self._max_waiting = max_waiting
        self._lines: dict[str | None, _Line] = {}
        self._lock = threading.Lock()

    def submit(self, work: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future: Future[T] = Future()
        with self._lock:
            line = self._lines.setdefault(TENANT.get(), _Line())
            if self._max_waiting is not None and len(line.waiting) >= self._max_waiting:
                raise ApiError(429, f"{self._max_waiting} of your requests wait already. Retry in 1 s.", None, 1)
            if line.num_threads < self._threads_each:
                super().submit(self._take_turn, line)
                line.num_threads += 1
            line.waiting.append((future, partial(work, *args, **kwargs)))
        return future

    def _take_turn(self, line: _Line) -> None:
        """One call, after which the tenant goes to the back of the pool's own queue."""
        while self._call_next(line):
            with suppress(RuntimeError):  # The pool is shutting down, so this thread does the rest.
                super().submit(self._take_turn, line)
                return

    def _call_next(self, line: _Line) -> bool:
        """Returns whether the thread is still the line's."""
        with self._lock:
            future, work = line.waiting.popleft() if line.waiting else (None, None)
        if future and work and future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except BaseException as error:  # noqa: BLE001 - Whoever waits gets it.
                future.set_exception(error)
        with self._lock:
            line.num_threads -= not line.waiting
            return bool(line.waiting)
