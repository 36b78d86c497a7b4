"""Lets short prompts pass one that waits for room in the engine's cache.

vLLM admits strictly in order, so the room that is left stays empty, and each step decodes fewer requests than it could.
"""

from collections import Counter

from vllm.v1.core.block_pool import BlockPool
from vllm.v1.request import Request

MAX_PASSED_BY = 16  # After this many have passed a prompt, the rest wait behind it.
MAX_PASSED_IN_A_STEP = 16  # vLLM looks each of them up in its cache, at every step.


class Backfill:
    def __init__(self, blocks: BlockPool) -> None:
        self._blocks = blocks
        self._block_tokens = blocks.hash_block_size
        self._passed_by: Counter[str] = Counter()
        self._passed_in_step: list[str] = []

    def steps_aside(self, request: Request, num_engine_tokens: int) -> bool:
        """For this step. A request that was preempted keeps its place."""
        if self._passed_in_step and self._passed_by[self._passed_in_step[0]] >= MAX_PASSED_BY:
            return True  # The first in line has been passed by the most.
        if (
            request.num_preemptions
            or len(self._passed_in_step) >= MAX_PASSED_IN_A_STEP
            or self._passed_by[request.request_id] >= MAX_PASSED_BY
            or self._has_room(request, num_engine_tokens)
        ):
            self._passed_by.update(self._passed_in_step)
            return False
        self._passed_in_step.append(request.request_id)
        return True

    def end_step(self) -> None:
        self._passed_in_step.clear()

    def forget(self, request: Request) -> None:
        self._passed_by.pop(request.request_id, None)

    def _has_room(self, request: Request, num_engine_tokens: int) -> bool:
        lacking = -(-request.num_tokens // self._block_tokens) - self._blocks.get_num_free_blocks()
        if lacking <= 0:
            return True
        # Blocks that it shares with a running request take no room. Those are a prefix, so the last one needed tells.
        if lacking > num_engine_tokens // self._block_tokens:
            return False
        shared = self._blocks.get_cached_block(request.block_hashes[lacking - 1], [0])
        return not shared or shared[0].ref_cnt > 0
