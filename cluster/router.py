"""Chooses the replica for a request."""

from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica


class LeastBusyRouter(RequestRouter):
    """The replica that the caller named; otherwise the one with the fewest requests, and equals take turns.

    Serve's FIFOMixin is left out, because it hands one request's choice to another.
    """

    _turn = 0

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        if pending_request:
            pending_request.routing_context.should_backoff = True  # Or Serve spins while the choices are full.
            wanted = pending_request.kwargs.get("replica")
            # If the one named is gone, any other will refuse the request at once.
            if named := [replica for replica in candidate_replicas if replica.replica_id.unique_id == wanted]:
                return [named]
        self._turn = (self._turn + 1) % len(candidate_replicas)
        return [candidate_replicas[self._turn :] + candidate_replicas[: self._turn]]

    def _get_pending_request_matching_internal_request_id(
        self, request_metadata: object = None
    ) -> PendingRequest | None:
        # The prompts of one HTTP request share that id. Serve would find only the last, and spin for ever on the rest.
        waiting = (each for each in self._pending_requests_to_fulfill if not each.future.done())
        return next((each for each in waiting if each.metadata is request_metadata), None)
