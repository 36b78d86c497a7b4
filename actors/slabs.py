"""Maps a shard's slabs into an engine's process, which joins the cluster as one more driver to do so.

Only a client of the object store can pin an object. A pin that another process held for the engine would end with that
process, and Ray could then give the memory away while the engine was still writing to it.
"""

import random
import signal

import ray

from memplane.actors.names import NAMESPACE, SHARD_PREFIX
from memplane.actors.object_store import map_slab
from memplane.kvpool.link import CALL_DEADLINE_S, MappedSlabs

OPEN_DEADLINE_S = 30.0


class ObjectStoreSlabs:
    """A SlabSource."""

    def __init__(self, address: str, node_ip: str, node_id: str) -> None:
        if not ray.is_initialized():
            _join(address, node_ip)
        self._node_id = node_id

    def map(self) -> MappedSlabs:
        try:
            shard = ray.get_actor(SHARD_PREFIX + self._node_id, NAMESPACE)
            epoch, refs = ray.get(shard.slab_refs.remote(), timeout=OPEN_DEADLINE_S)
            return MappedSlabs(epoch, [map_slab(ref, timeout_s=CALL_DEADLINE_S) for ref in refs])
        except (ValueError, ray.exceptions.RayError) as error:
            raise ConnectionError(f"this node's shard gave no slabs ({type(error).__name__})") from None


def _join(address: str, node_ip: str) -> None:
    random_state = random.getstate()
    on_sigterm = signal.getsignal(signal.SIGTERM)
    # vLLM seeds `random`, Ray draws an id from it, and two drivers with one id keep Ray's head busy for ever.
    random.seed()
    ray.init(address, namespace=NAMESPACE, log_to_driver=False, configure_logging=False, _node_ip_address=node_ip)
    random.setstate(random_state)
    signal.signal(signal.SIGTERM, on_sigterm)  # ray.init replaced vLLM's handler.
