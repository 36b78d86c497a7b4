"""How a shard reaches the others."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import ray
from ray.actor import ActorHandle

NAMESPACE = "memplane"


def shard_name(node_id: str) -> str:
    return f"shard-{node_id}"


def find_shard(node_id: str) -> ActorHandle:
    """Raises ValueError if the node has none."""
    return ray.get_actor(shard_name(node_id), NAMESPACE)


class RayPeers:
    def __init__(self) -> None:
        self._shards: dict[str, ActorHandle] = {}
        self._finder = ThreadPoolExecutor(2, "memplane-find")  # Finding one asks the head, which may be away.

    def call(self, node: str, method: str, *arguments: Any) -> Future[Any]:
        outcome: Future[Any] = Future()

        def settle(reply: Future[Any]) -> None:
            if error := reply.exception():
                self._shards.pop(node, None)
                outcome.set_exception(error)
            else:
                outcome.set_result(reply.result())

        def send(shard: ActorHandle) -> None:
            shard.lender.remote(method, *arguments).future().add_done_callback(settle)

        def find_and_send() -> None:
            try:
                send(self._shards.setdefault(node, find_shard(node)))
            except (ValueError, ray.exceptions.RayError) as error:
                outcome.set_exception(error)

        if shard := self._shards.get(node):
            send(shard)
        else:
            self._finder.submit(find_and_send)
        return outcome
