"""On a CPU, gives loads a step of their own, in which the model does not run.

A load overlaps with nothing there. Without this, its request would hold its blocks through a whole pass that it has no
part in. vLLM can load within a step, but after a failure others may have shared the blocks.
"""

import sys

from vllm.v1.request import Request, RequestStatus


class LoadStep:
    def __init__(self) -> None:
        self._requests: dict[Request, bool] = {}  # With whether the pool may hold some of it.
        self._paused: list[Request] = []
        self._follows_one = self._is_full = False

    def admit(self, request: Request, may_load: bool) -> None:
        self._requests[request] = may_load
        if may_load:
            self._plan()

    def forget(self, request: Request) -> None:
        """Its blocks are about to be free."""
        self._requests.pop(request, None)
        self._plan()

    def defers(self, num_loaded_tokens: int) -> bool:
        """A request that loads nothing would make the model run. It waits one step, and so do those behind it."""
        self._is_full |= bool(self._paused) and not num_loaded_tokens
        return self._is_full

    def end_step(self) -> None:
        for request in self._paused:
            request.next_decode_eligible_step = 0
        self._follows_one = bool(self._paused)
        self._is_full = False
        self._paused = []

    def _plan(self) -> None:
        """Never two in a row, and none while a request is about to run on what it has loaded."""
        if self._paused or self._follows_one:
            return
        waiting = (each.status for each, may_load in self._requests.items() if may_load)
        if RequestStatus.WAITING in (statuses := set(waiting)) and RequestStatus.WAITING_FOR_REMOTE_KVS not in statuses:
            self._paused = [each for each in self._requests if each.status == RequestStatus.RUNNING]
            for request in self._paused:
                request.next_decode_eligible_step = sys.maxsize
