"""Tells the replica what each request really reused."""

import time
from collections.abc import Callable, Container
from typing import NamedTuple

from vllm.v1.request import Request

from memplane.engine.connector.options import options_of
from memplane.engine.reuse import REPORT_HEADER, CacheShape, Miss, MissCause, Report, Reused


class Loaded(NamedTuple):
    """Where in the prompt the tokens from each source end. Those after them came from another node."""

    dram_end: int = 0
    disk_end: int = 0
    is_shared: bool = False
    """Those after them came from the shared tier instead."""
    load_s: float = 0.0


NOTHING_LOADED = Loaded()


class Reporter:
    def __init__(self) -> None:
        self._waiting: dict[str, tuple[Request, int]] = {}
        self._carrying: dict[str, Request] = {}

    @property
    def has_work(self) -> bool:
        """Some request has yet to give its first output."""
        return bool(self._waiting or self._carrying)

    def note_engine_hit(self, request: Request, num_tokens: int) -> None:
        is_moved = bool(options_of(request).reply)  # That counts as a preemption.
        if request.num_preemptions == is_moved:
            self._waiting[request.request_id] = request, num_tokens

    def report(
        self,
        running: Container[str],
        cache: CacheShape,
        is_lossy: bool,
        cause: Callable[[Request], MissCause],
        loaded: Callable[[Request], Loaded],
    ) -> None:
        """Settle the accounts of requests that run for the first time. Any load of theirs has ended, well or badly."""
        for request_id in [each for each in self._waiting if each in running]:
            request, num_engine_tokens = self._waiting.pop(request_id)
            total = request.num_computed_tokens
            engine = total if cache.why_not_pooled else min(num_engine_tokens, total)
            *ends, is_shared, load_s = loaded(request)
            dram_end, disk_end = (min(max(end, engine), total) for end in ends)
            # vLLM's own count includes loads that failed.
            request.prefill_stats.set(request.num_tokens, engine, total - engine)
            furthest = {"shared" if is_shared else "remote": total - disk_end}
            report = Report(
                prompt_id=options_of(request).prompt_id,
                reused=Reused(engine=engine, dram=dram_end - engine, disk=disk_end - dram_end, **furthest),
                exact=not (is_lossy and total),
                miss=Miss(cause=cause(request), at_token=total),
                load_s=load_s,
                scheduled_s=time.monotonic(),
                cache=cache if options_of(request).describe else None,
            )
            if is_lossy and report.exact:  # So that it stays exact if it is preempted.
                request.prefix_cache_hit_limit = 0
            # The one free-form field of a first output. `kv_transfer_params` comes only with the last, and never for
            # a request that ends on a stop string.
            request.trace_headers = {**(request.trace_headers or {}), REPORT_HEADER: report.model_dump_json()}
            self._carrying[request_id] = request

    def withdraw_sent(self) -> None:
        """vLLM puts a request's headers on every output. It takes `prefill_stats` away with the first."""
        for request in [each for each in self._carrying.values() if each.prefill_stats is None]:
            del self._carrying[request.request_id]
            others = {name: value for name, value in request.trace_headers.items() if name != REPORT_HEADER}
            request.trace_headers = others or None

    def forget(self, request: Request) -> None:
        self._waiting.pop(request.request_id, None)
        self._carrying.pop(request.request_id, None)
