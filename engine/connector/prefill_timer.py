"""Times prefills from the scheduler, for an engine with no replica around it to do so."""

from vllm.v1.request import Request

from memplane.kvpool.rate import Rate

TIMED_TOKENS = 256  # A shorter prefill says little of the engine's speed.


class PrefillTimer:
    def __init__(self) -> None:
        self._rate = Rate(memory_s=20)
        self._running: dict[Request, tuple[int, float]] = {}  # With how many tokens it computes, and since when.
        self._last_end_s = 0.0

    @property
    def tokens_per_s(self) -> float:
        """Until it is known, loading always seems the quicker."""
        return self._rate.per_s or 1.0

    def begin(self, request: Request, now_s: float) -> None:
        """It is about to run for the first time."""
        num_tokens = request.num_prompt_tokens - request.num_computed_tokens
        if num_tokens >= TIMED_TOKENS:
            self._running[request] = num_tokens, now_s

    def collect(self, now_s: float) -> None:
        """Count those that have given their first token. Time that prompts share in a batch is counted once."""
        for request in [each for each in self._running if each.num_output_tokens or each.is_finished()]:
            num_tokens, began_s = self._running.pop(request)
            if request.num_output_tokens and not request.num_preemptions:
                self._rate.add(num_tokens, now_s - max(began_s, self._last_end_s), now_s)
                self._last_end_s = now_s
