"""Tells the replica what each request really reused."""

from collections.abc import Callable, Iterable

from vllm.v1.request import Request

from memplane.engine.reuse import REPORT_HEADER, Miss, MissCause, Report, Reused


def options(request: Request) -> dict[str, str]:
    """What the replica asked for: `ticket`, which names its report, and `cache`."""
    return request.kv_transfer_params or {}


class Reporter:
    def __init__(self) -> None:
        self._waiting: dict[str, tuple[Request, int]] = {}

    def note_engine_hit(self, request: Request, num_tokens: int) -> None:
        if not request.num_preemptions:
            self._waiting[request.request_id] = request, num_tokens

    def report(self, running: Iterable[str], cause: Callable[[Request], MissCause], why_not_pooled: str | None) -> None:
        """Settle the accounts of requests that run for the first time. Any load of theirs has ended, well or badly."""
        for request_id in self._waiting.keys() & running:
            request, num_engine_tokens = self._waiting.pop(request_id)
            total = request.num_computed_tokens
            engine = total if why_not_pooled else min(num_engine_tokens, total)
            # vLLM's own count includes loads that failed.
            request.prefill_stats.set(request.num_prompt_tokens, engine, total - engine)
            report = Report(
                ticket=options(request).get("ticket", ""),
                reused=Reused(engine=engine, dram=total - engine),
                miss=Miss(cause=cause(request), at_token=total),
                why_not_pooled=why_not_pooled,
            )
            # The one free-form field of a first output. `kv_transfer_params` comes only with the last, and never for
            # a request that ends on a stop string.
            request.trace_headers = {**(request.trace_headers or {}), REPORT_HEADER: report.model_dump_json()}

    def forget(self, request: Request) -> None:
        self._waiting.pop(request.request_id, None)
