"""Tells the replica what each request really reused."""

from collections.abc import Callable, Iterable

from vllm.v1.request import Request

from memplane.engine.connector.jobs import WorkerCache
from memplane.engine.reuse import REPORT_HEADER, Miss, MissCause, Report, Reused


def options(request: Request) -> dict[str, str]:
    """What the replica asked for: `ticket`, which names its report, `tenant` and `cache`."""
    return request.kv_transfer_params or {}


class Reporter:
    def __init__(self) -> None:
        self._waiting: dict[str, tuple[Request, int]] = {}

    def note_engine_hit(self, request: Request, num_tokens: int) -> None:
        if not request.num_preemptions:
            self._waiting[request.request_id] = request, num_tokens

    def report(
        self,
        running: Iterable[str],
        cache: WorkerCache,
        cause: Callable[[Request], MissCause],
        dram_tokens: Callable[[Request], int],
    ) -> None:
        """Settle the accounts of requests that run for the first time. Any load of theirs has ended, well or badly."""
        for request_id in self._waiting.keys() & running:
            request, num_engine_tokens = self._waiting.pop(request_id)
            total = request.num_computed_tokens
            engine = total if cache.why_not_pooled else min(num_engine_tokens, total)
            dram = max(min(dram_tokens(request), total) - engine, 0)
            # vLLM's own count includes loads that failed.
            request.prefill_stats.set(request.num_prompt_tokens, engine, total - engine)
            report = Report(
                ticket=options(request).get("ticket", ""),
                reused=Reused(engine=engine, dram=dram, disk=total - engine - dram),
                exact=not (cache.is_lossy and total),
                miss=Miss(cause=cause(request), at_token=total),
                why_not_pooled=cache.why_not_pooled,
            )
            if cache.is_lossy and report.exact:  # So that it stays exact if it is preempted.
                request.prefix_cache_hit_limit = 0
            # The one free-form field of a first output. `kv_transfer_params` comes only with the last, and never for
            # a request that ends on a stop string.
            request.trace_headers = {**(request.trace_headers or {}), REPORT_HEADER: report.model_dump_json()}

    def forget(self, request: Request) -> None:
        self._waiting.pop(request.request_id, None)
