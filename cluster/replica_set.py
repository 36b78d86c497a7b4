"""A model's replicas, as the ingress sees them."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from memplane.cluster.model_call import CURRENT_CALL, ModelCall
from memplane.engine.generation import Accepted, Generation, Refusal, Tokens

ACCEPT_DEADLINE_S = 120.0  # Long enough for a dead engine to be replaced.
DESCRIBE_DEADLINE_S = 5.0


class ReplicaSet:
    def __init__(self, handle: DeploymentHandle, codec: str) -> None:
        self._codec = codec
        self._handle, self._streaming = handle, handle.options(stream=True, method_name="generate")

    async def generate(self, generation: Generation) -> AsyncGenerator[Tokens | Refusal, None]:
        """Run one prompt of the current call on a replica. Closing the generator aborts it there."""
        call = CURRENT_CALL.get()
        async with aclosing(self._messages(call, generation)) as messages:
            async for message in messages:
                if isinstance(message, Refusal):
                    call.refusal = message
                yield message

    async def _messages(self, call: ModelCall, generation: Generation) -> AsyncGenerator[Tokens | Refusal, None]:
        prompt = {**generation.prompt, "cache_salt": call.salt(self._codec, generation.prompt.get("cache_salt"))}
        generation = replace(generation, prompt=prompt, use_cache=call.options.cache == "on", tenant=call.tenant)
        stream = self._streaming.remote(generation, replica=call.options.replica)
        try:
            async with asyncio.timeout(ACCEPT_DEADLINE_S):
                first = await anext(stream)
            if not isinstance(first, Accepted):
                yield first
                return
            async for message in stream:
                if isinstance(message, Tokens) and message.report:
                    call.reports.append((first, message.report))
                yield message
        except TimeoutError:
            yield Refusal(503, f"No replica took the request in {ACCEPT_DEADLINE_S:.0f} s. Retry, or add replicas.")
        except (RayError, RayServeException):
            yield Refusal(503, "The replica stopped while it had this request, and is being replaced. Retry.")
        finally:
            stream.cancel()

    async def describe(self) -> list[dict[str, Any]]:
        """Those that answer."""
        try:
            async with asyncio.timeout(DESCRIBE_DEADLINE_S + 1):
                replies = await self._handle.broadcast("describe").results_async(
                    timeout_s=DESCRIBE_DEADLINE_S, return_exceptions=True
                )
        except (TimeoutError, RayError, RayServeException):
            return []
        return sorted((reply for reply in replies if isinstance(reply, dict)), key=lambda reply: reply["id"])
