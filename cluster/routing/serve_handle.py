"""Makes a Ray Serve handle go to the replica that we name. All that we use of Serve's private parts is here."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from ray.serve.exceptions import DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle
from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica


class NamedReplica(RequestRouter):
    """Takes the call's `replica` argument. Serve's own loop would let calls to a silent replica hold up all others."""

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        return [candidate_replicas]

    async def _choose_replica_for_request(
        self, pending_request: PendingRequest, *, is_retry: bool = False
    ) -> RunningReplica:
        if (wanted := pending_request.kwargs.get("replica")) is None:
            return await super()._choose_replica_for_request(pending_request, is_retry=is_retry)
        named = [replica for name, replica in self.curr_replicas.items() if name.unique_id == wanted]
        if is_retry or not named:
            raise DeploymentUnavailableError(self._deployment_id)
        return named[0]


class Deployment:
    def __init__(self, handle: DeploymentHandle) -> None:
        self._plain = handle.options(stream=False)  # This also starts its router.
        self._streaming = handle.options(stream=True, method_name="generate")
        self._router = self._plain._router._asyncio_router

    @property
    def replicas(self) -> Collection[str]:
        router = self._router.request_router
        return [name.unique_id for name in list(router.curr_replicas)] if router else []

    def call(self, replica: str, method: str, *arguments: object) -> Any:
        return getattr(self._plain, method).remote(*arguments, replica=replica)

    def generate(self, replica: str, generation: object) -> Any:
        return self._streaming.remote(generation, replica=replica)

    @contextmanager
    def queued(self) -> Iterator[None]:
        """So that Serve's autoscaler counts a request that waits with us."""
        self._router._metrics_manager.inc_num_queued_requests()
        try:
            yield
        finally:
            self._router._metrics_manager.dec_num_queued_requests()
