"""A model's prefill replicas. They compute long new prompts, so that no stream on a decoding replica stalls for one."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from memplane.cluster.routing.fleet import Fleet
from memplane.cluster.routing.router import Prompt, Route, Router
from memplane.cluster.routing.shard_watch import ShardWatch
from memplane.engine.channel.client import ReplicaRequest
from memplane.engine.channel.messages import Generation, ReplicaInfo
from memplane.engine.channel.stream import OutputProcessor, Stream, for_one_token
from memplane.engine.reuse import Report
from memplane.kvpool.index.keys import Key, part_keys
from memplane.kvpool.messages import Pin
from memplane.wire.errors import ApiError

logger = logging.getLogger(__name__)
LEAST_TOKENS = 256  # Of new ones. Fewer lengthen one step, and cost less than the handover.
LONGEST_WAIT_S = 5.0
LONGEST_WAIT_PROMPTS = 4  # Behind a longer queue than both of these, a prompt is computed where it will be decoded.
NUM_PULLS = 8  # For each prompt, about.
LEAST_PULL_PERIOD_S = 0.1
PIN_S = 2.0


class Handover(NamedTuple):
    generation: Generation
    """For the decoding replica."""
    replica: str
    report: Report


class Prefillers:
    def __init__(
        self, router: Router, fleet: Fleet, shards: ShardWatch, processor: OutputProcessor, dram_bytes: int
    ) -> None:
        self.router = router
        self.fleet = fleet
        self._shards = shards
        self._processor = processor
        self._dram_bytes = dram_bytes
        self._unfinished: Counter[Key] = Counter()  # The chunks that they are computing.

    def should_take(self, generation: Generation, keys: Sequence[Key], decoder: Route) -> bool:
        """`generation` is as it would go to `decoder`."""
        cache = decoder.replica.heartbeat.info.cache
        if not (keys and cache.root and self.router.answering() and _is_pooled_whole(generation)):
            return False
        # The decoder's router counts on chunks from the moment that it has routed a prompt which has them.
        num_unfinished = len(self._unfinished.keys() & keys) if self._unfinished else 0
        num_chunks = _count_new_chunks(decoder) + num_unfinished
        return num_chunks * cache.chunk_tokens >= LEAST_TOKENS

    async def prefill(self, generation: Generation, keys: Sequence[Key], decoder: Route) -> Handover | None:
        """None if the decoder must compute it after all. It loads whatever has reached the pool by then."""
        if not self.router.answering():
            return None
        target = decoder.replica.heartbeat.info
        route = self.router.assign(Prompt(len(generation.tokens), lambda info: keys), time.monotonic())
        source = route.replica.heartbeat.info
        new_keys = Counter(keys[max(len(keys) - _count_new_chunks(decoder), 0) :])
        self._unfinished += new_keys
        try:
            longest_s = max(LONGEST_WAIT_S, LONGEST_WAIT_PROMPTS * route.work_s)
            if source.cache.root != target.cache.root or route.expected_s - route.work_s > longest_s:
                return None
            report = await self._compute(generation, keys, route, target)
        except (ConnectionError, ApiError) as error:
            if isinstance(error, ApiError) and error.status != 503:
                raise
            logger.warning("The prefill replica %s was lost. A decoding one computes its prompt.", route.replica.id)
            self.fleet.avoid(route.replica.id)
            return None
        finally:
            self._unfinished -= new_keys
            self.router.end(route, time.monotonic())
        await self._until_stored(source, keys, report.prompt_id)
        holders = [node for node in dict.fromkeys([source.node, *generation.options.holders]) if node != target.node]
        return Handover(generation.with_options(holders=holders, is_handed_over=True), route.replica.id, report)

    async def _compute(self, generation: Generation, keys: Sequence[Key], route: Route, target: ReplicaInfo) -> Report:
        """Raises ApiError, ConnectionError."""
        source = route.replica.heartbeat.info
        nodes = dict.fromkeys([*route.holders, target.node, *generation.options.holders])
        holders = [node for node in nodes if node != source.node]
        # Pinned, a model with windows or recurrent layers leaves a checkpoint at the prompt's end.
        prompt_only = generation.with_options(holders=holders, is_pinned=True, on_demand=None, openers=None, reply=())
        prompt_only = for_one_token(prompt_only)
        channel = self.fleet.channel(route.replica.id)
        reports: list[Report] = []
        run = ReplicaRequest(Stream(self._processor, prompt_only, int), reports.append, can_move=True)
        pulling = asyncio.create_task(self._pull(keys, source, target, route.work_s))
        try:
            channel.start(run, prompt_only, route.work_s)
            await run.stream.next()
        finally:
            pulling.cancel()
            channel.end(run)
            run.stream.close()
        if not reports:
            raise ConnectionError("its engine ended the request with no token")
        return reports[0]

    async def _pull(self, keys: Sequence[Key], source: ReplicaInfo, target: ReplicaInfo, work_s: float) -> None:
        """Have the decoder's node read each chunk while later ones are computed."""
        while source.node != target.node:
            await asyncio.sleep(max(work_s / NUM_PULLS, LEAST_PULL_PERIOD_S))
            parts = [(part_keys(keys, part), [source.node]) for part in range(source.cache.num_parts)]
            with suppress(ApiError):
                await self._shards.prefetch(target.node, parts, self._dram_bytes)

    async def _until_stored(self, source: ReplicaInfo, keys: Sequence[Key], name: str) -> None:
        """The last chunks reach the pool after the token has left. A pin waits for them, and then keeps them."""
        pin = Pin(name, keys, source.cache.num_parts, PIN_S, is_implied=True)
        with suppress(ApiError):
            await self._shards.pin(source.node, pin._replace(with_checkpoint=source.cache.has_checkpoints))


def _count_new_chunks(route: Route) -> int:
    return route.num_new_tokens // route.replica.heartbeat.info.cache.chunk_tokens


def _is_pooled_whole(generation: Generation) -> bool:
    """Whether one replica would store all of the prompt's KV, and another would load it."""
    options = generation.options
    limits = [limit for limit in (options.pooled_tokens, options.scratch_from) if limit is not None]
    is_stored = options.use_cache and options.use_pool and all(limit >= len(generation.tokens) for limit in limits)
    is_loaded = not generation.sampling_params.skip_reading_prefix_cache and "prompt_embeds" not in generation.prompt
    return is_stored and is_loaded
