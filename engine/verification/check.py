"""Computes a prompt again, under a salt that finds nothing, and compares that KV with what each tier holds of it."""

import asyncio
import time
import uuid
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch
from vllm.inputs import tokens_input
from vllm.sampling_params import SamplingParams

from memplane.engine.channel.engine import Engine
from memplane.engine.channel.messages import Generation, ReplicaInfo
from memplane.engine.connector.options import ConnectorOptions
from memplane.engine.verification import blocks
from memplane.engine.verification.findings import Fault, Sample, TierCheck
from memplane.kvpool.client import Shards
from memplane.kvpool.index.keys import Key, part_keys
from memplane.kvpool.messages import UNSHARED_TENANT
from memplane.kvpool.server import ShardServer
from memplane.wire.errors import ApiError

STORE_DEADLINE_S = 5.0
SHARD_DEADLINE_S = 30.0
P = ParamSpec("P")
T = TypeVar("T")


class Check:
    def __init__(self, engine: Engine, info: ReplicaInfo, shards: Shards) -> None:
        assert info.cache.block
        self._engine = engine
        self._info = info
        self._shards = shards
        self._block = info.cache.block
        self._num_blocks = info.cache.chunk_bytes // info.cache.num_parts // self._block.num_bytes

    async def seed(self, sample: Sample) -> None:
        """Put a prompt in the pool."""
        await self._compute(self._generation(sample._replace(tokens=sample.tokens[: self._engine.max_tokens - 1])))

    async def run(self, sample: Sample) -> list[TierCheck]:
        """Only what the pool still holds is computed, so nothing that was erased comes back."""
        keys = self._generation(sample).chunk_keys(self._info)
        parts = range(self._info.cache.num_parts)
        held = [await self._inspect(ShardServer.held, part_keys(keys, part)) for part in parts]
        if not (num_chunks := max(count for tiers in held for count in tiers.values())):
            return []
        tokens = sample.tokens[: num_chunks * self._info.cache.chunk_tokens]
        salt = uuid.uuid4().hex
        reference = self._generation(sample._replace(tokens=tokens, salt=salt, tenant=UNSHARED_TENANT))
        reference.options.quotes = {salt: 0}
        fresh_keys = reference.chunk_keys(self._info)
        checks = {tier: TierCheck(tier=tier) for tier in held[0]}
        try:
            await self._compute(reference)
            for part in parts:
                await self._compare(part_keys(keys, part), part_keys(fresh_keys, part), part, checks)
        finally:
            await self._engine.purge([salt])
            for part in parts:
                await self._inspect(ShardServer.drop, part_keys(fresh_keys, part)[0])
        return [check for check in checks.values() if check.blocks]

    async def _compute(self, generation: Generation) -> None:
        """And wait until DRAM has it, as far as there is room."""
        await self._engine.prefill(generation)
        keys = generation.chunk_keys(self._info)
        deadline_s = time.monotonic() + STORE_DEADLINE_S
        for part in range(self._info.cache.num_parts):
            own = part_keys(keys, part)
            while (await self._inspect(ShardServer.held, own))["dram"] < len(own) and time.monotonic() < deadline_s:
                await asyncio.sleep(0.02)

    async def _compare(
        self, keys: Sequence[Key], fresh_keys: Sequence[Key], part: int, checks: dict[str, TierCheck]
    ) -> None:
        sketches: list[torch.Tensor] = []
        for key in fresh_keys:
            if fresh := await self._read("dram", key):
                sketches += map(blocks.sketch, fresh[0])
        faulty = []
        block_tokens = self._info.cache.chunk_tokens // self._num_blocks
        for index, (key, fresh_key) in enumerate(zip(keys, fresh_keys, strict=False)):
            if not (fresh := await self._read("dram", fresh_key)):
                break
            for tier, check in checks.items():
                rows, is_readable = await self._read(tier, key) or (torch.empty(0), True)
                for number, (row, fresh_row) in enumerate(zip(rows, fresh[0], strict=False), index * self._num_blocks):
                    verdict = await asyncio.to_thread(blocks.judge, row, is_readable, fresh_row, sketches, self._block)
                    check.blocks += 1
                    if verdict.kind is None:
                        check.largest_error = max(check.largest_error, verdict.error)
                        continue
                    fault = Fault(kind=verdict.kind, chunk=key.hex(), part=part, at_token=number * block_tokens)
                    fault.belongs_at_token = verdict.belongs_at and verdict.belongs_at * block_tokens
                    check.faults.append(fault)
                    faulty.append((key, tier))
        for key, tier in faulty:
            await self._inspect(ShardServer.drop, key, tier)

    async def _read(self, tier: str, key: Key) -> tuple[torch.Tensor, bool] | None:
        if not (stored := await self._inspect(ShardServer.read, tier, key)):
            return None
        rows = await asyncio.to_thread(blocks.numbers, stored.content, self._block, self._num_blocks)
        return rows, stored.is_readable

    async def _inspect(self, method: Callable[Concatenate[Any, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        try:
            async with asyncio.timeout(SHARD_DEADLINE_S):
                shard = await self._shards.connection(self._info.node)
                return await shard.call(method, *args, **kwargs)
        except (ConnectionError, TimeoutError):
            raise ApiError(503, "A shard did not finish the check. See `memplane status`.") from None

    def _generation(self, sample: Sample) -> Generation:
        prompt = tokens_input(sample.tokens, cache_salt=sample.salt)
        arguments = {"lora_request": self._engine.adapters.get(sample.adapter or "")}
        return Generation(prompt, SamplingParams(max_tokens=1), arguments, ConnectorOptions(tenant=sample.tenant))
