"""The ingress's handle to the workflow workers. Serve's own would hold a call until a dead worker's successor runs."""

import asyncio
from functools import partial
from types import SimpleNamespace
from typing import Any

from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from memplane.actors import membership


class WorkerHandle:
    def __init__(self, handle: DeploymentHandle) -> None:
        """Call on the event loop. Calls do wait for the first worker to start."""
        handle._init()  # Otherwise its first call does that, and blocks the event loop for as long as the head is away.
        self._handle = handle
        self.broadcast = handle.broadcast
        self._have_run = False
        self._all_gone: asyncio.Future[None] = asyncio.Future()
        membership.watch({membership.WORKERS: self._on_change})

    def __getattr__(self, method: str) -> SimpleNamespace:
        return SimpleNamespace(remote=partial(self._call, method))

    async def _call(self, method: str, *arguments: Any) -> Any:
        if not (all_gone := self._all_gone).done():
            reply = asyncio.ensure_future(getattr(self._handle, method).remote(*arguments))
            try:
                await asyncio.wait([reply, all_gone], return_when=asyncio.FIRST_COMPLETED)
                if reply.done():
                    return reply.result()
            finally:
                reply.cancel()
        raise RayServeException("No workflow worker is running.")

    def _on_change(self, replicas: list[Any]) -> None:
        self._have_run |= bool(replicas)
        if replicas and self._all_gone.done():
            self._all_gone = asyncio.Future()
        elif self._have_run and not replicas and not self._all_gone.done():
            self._all_gone.set_result(None)
