"""Reaches the shard actor from an engine's process, which joins the cluster as one more driver."""

import random
import signal
from collections.abc import Sequence
from typing import Any

import ray

from memplane.actors.object_store import map_slab
from memplane.actors.peers import NAMESPACE, find_shard
from memplane.kvpool.index.keys import Key
from memplane.kvpool.link import Greeting, ShardError
from memplane.kvpool.messages import Found, Grant, Offer, Remote, Ticket
from memplane.kvpool.policy.base import Turn
from memplane.kvpool.tiers.slab import Buffer

CALL_DEADLINE_S = 2.0
GREET_DEADLINE_S = 30.0


def local_shard_arguments() -> dict[str, str]:
    """What a child of this process passes to RayShardClient to reach this node's shard."""
    context = ray.get_runtime_context()
    return {"address": context.gcs_address, "node_ip": ray.util.get_node_ip_address(), "node_id": context.get_node_id()}


class RayShardClient:
    def __init__(self, address: str, node_ip: str, node_id: str) -> None:
        if not ray.is_initialized():
            _join(address, node_ip)
        self._node_id = node_id
        self._actor: Any = None

    def greet(self) -> Greeting:
        """Comes before any other call."""
        try:
            self._actor = find_shard(self._node_id)
        except (ValueError, ray.exceptions.RayError):
            raise ShardError("this node has no shard") from None
        return _result(self._actor.greet.remote(), GREET_DEADLINE_S)

    def map_slabs(self, epoch: str) -> list[Buffer]:
        current_epoch, refs = _result(self._actor.slab_refs.remote())
        if current_epoch != epoch:
            raise ShardError("the shard was replaced")
        try:
            return [map_slab(ref, timeout_s=CALL_DEADLINE_S) for ref in refs]
        except ray.exceptions.RayError as error:
            raise ShardError(type(error).__name__) from None

    def lookup(self, keys: Sequence[Key]) -> Found:
        return _result(self._actor.lookup.remote(keys))

    def find_remote(self, keys: Sequence[Key], nodes: Sequence[str]) -> Remote | None:
        return _result(self._actor.find_remote.remote(keys, nodes), 2 * CALL_DEADLINE_S)

    def lease(self, ticket: Ticket, keys: Sequence[Key], remote: Remote | None = None) -> Grant:
        return _result(self._actor.lease.remote(ticket, keys, remote))

    def release(self, ticket: Ticket) -> None:
        self._actor.release.remote(ticket)

    def reserve(self, ticket: Ticket, offer: Offer) -> Grant:
        return _result(self._actor.reserve.remote(ticket, offer))

    def finish_write(self, ticket: Ticket, publish: bool) -> None:
        self._actor.finish_write.remote(ticket, publish)

    def end_turn(self, request: str, turn: Turn) -> None:
        self._actor.end_turn.remote(request, turn)


def _result(ref: ray.ObjectRef, deadline_s: float = CALL_DEADLINE_S) -> Any:
    try:
        return ray.get(ref, timeout=deadline_s)
    except ray.exceptions.RayError as error:
        raise ShardError(type(error).__name__) from None


def _join(address: str, node_ip: str) -> None:
    random_state, on_sigterm = random.getstate(), signal.getsignal(signal.SIGTERM)
    # vLLM seeds `random`, Ray draws an id from it, and two drivers with one id keep Ray's head busy for ever.
    random.seed()
    ray.init(address, namespace=NAMESPACE, log_to_driver=False, configure_logging=False, _node_ip_address=node_ip)
    random.setstate(random_state)
    signal.signal(signal.SIGTERM, on_sigterm)  # ray.init replaced vLLM's handler.
