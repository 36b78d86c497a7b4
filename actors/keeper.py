"""Tells shards to keep the KV of waiting workflows."""

import logging
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ray.exceptions import RayError

from memplane.actors.peers import find_shard

logger = logging.getLogger(__name__)


class Keeper:
    def __init__(self) -> None:
        self._sender = ThreadPoolExecutor(1, "memplane-keep")  # One thread, so that a release follows its hold.

    def __call__(self, name: str, prompt: Mapping[str, Any], ttl_s: float) -> None:
        """`prompt` is the `kv` of the ingress's reply."""
        self._sender.submit(self._send, name, prompt["node"], list(map(bytes.fromhex, prompt["keys"])), ttl_s)

    def _send(self, name: str, node: str, keys: list[bytes], ttl_s: float) -> None:
        try:
            find_shard(node).hold.remote(name, keys if ttl_s else [], ttl_s)
        except (ValueError, RayError):
            logger.debug("The node %s has no shard. Its KV will be found by the request, or computed.", node)
