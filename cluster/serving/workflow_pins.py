"""Has shards keep the KV of waiting workflows."""

import asyncio
import contextvars
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from memplane.kvpool.client import Shards
from memplane.kvpool.messages import Pin
from memplane.kvpool.server import ShardServer
from memplane.wire.errors import ApiError

DEADLINE_S = 5.0


class WorkflowPins:
    def __init__(self, shards: Shards) -> None:
        """Call on the event loop."""
        self._shards = shards
        self._loop = asyncio.get_running_loop()
        self._turns: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)  # By node, so that an unpin follows its pin.

    def __call__(self, name: str, prompt: Mapping[str, Any], ttl_s: float) -> None:
        """From any thread. `prompt` is the `kv` of the ingress's reply."""
        keys = list(map(bytes.fromhex, prompt["keys"]))
        with_checkpoint = prompt.get("with_checkpoint", False)
        pin = Pin(name, keys, prompt.get("parts", 1), ttl_s, waits=False, with_checkpoint=with_checkpoint)
        contextvars.Context().run(asyncio.run_coroutine_threadsafe, self._send(prompt["node"], pin), self._loop)

    async def _send(self, node: str, pin: Pin) -> None:
        """If this fails, the next request finds the KV by itself, or computes it."""
        with suppress(ConnectionError, TimeoutError, ApiError):
            async with asyncio.timeout(DEADLINE_S), self._turns[node]:
                shard = await self._shards.connection(node)
                await (shard.call(ShardServer.pin, pin) if pin.ttl_s else shard.call(ShardServer.unpin, pin.name))
