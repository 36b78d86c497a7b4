"""Runs the worker's SQL on threads, so that a slow disk or a held lock never stalls its event loop.

A caller that is cancelled still waits for its transaction. So nothing commits behind the back of whoever cleans up.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")
MAX_READERS = 4
_readers = ThreadPoolExecutor(MAX_READERS, "memplane-sql-read")
# One, so that changes commit in the order of asking. Several would queue for SQLite's lock by sleeping.
_writer = ThreadPoolExecutor(1, "memplane-sql-write")


async def read(query: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    return await _outcome(_readers.submit(query, *args, **kwargs))


async def write(transaction: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    return await _outcome(_writer.submit(transaction, *args, **kwargs))


async def _outcome(work: Future[T]) -> T:
    outcome = asyncio.wrap_future(work)
    try:
        return await asyncio.shield(outcome)
    except asyncio.CancelledError:
        work.cancel()  # It succeeds only if no thread has begun the work.
        while not outcome.done():
            with suppress(asyncio.CancelledError, Exception):
                await asyncio.shield(outcome)
        raise
