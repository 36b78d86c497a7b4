"""A model's replicas, as the ingress sees them: a prompt waits its turn, is routed, and moves if its replica goes."""

import asyncio
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from memplane.cluster.config.schema import Config
from memplane.cluster.routing.admission import Admission
from memplane.cluster.routing.fleet import TICK_S, Fleet
from memplane.cluster.routing.router import Prompt, Route, Router
from memplane.cluster.routing.shard_watch import ShardWatch
from memplane.cluster.serving.attempt import Attempt, Drained, PromptState
from memplane.cluster.serving.metrics import ModelMetrics, TokenTimer
from memplane.cluster.serving.model_call import CURRENT_CALL, ModelCall
from memplane.cluster.serving.prefillers import Prefillers
from memplane.cluster.serving.seen_prompts import SeenPrompts
from memplane.engine.channel.client import ReplicaChannel
from memplane.engine.channel.messages import Generation, Heartbeat, ReplicaInfo
from memplane.engine.channel.server import ReplicaService
from memplane.engine.channel.stream import OutputProcessor, Stream
from memplane.engine.connector.options import ConnectorOptions
from memplane.kvpool.index.keys import Key
from memplane.wire.errors import ApiError
from memplane.wire.members import Members

DESCRIBE_DEADLINE_S = 5.0
MAX_FAILURES = 3  # A request that kills engines must not kill them all.
Keys = Callable[[ReplicaInfo], Sequence[Key]]


class ReplicaSet:
    def __init__(
        self,
        name: str,
        members: Members,
        config: Config,
        shards: ShardWatch,
        processor: OutputProcessor,
        is_caught_up: Callable[[Heartbeat], Awaitable[bool]],
    ) -> None:
        """Call on the ingress's event loop. `members` are of both roles."""

        def follow(router: Router, *, only_prefills: bool) -> Fleet:
            some = members.where(lambda member: member.only_prefills == only_prefills)
            new_channel = partial(ReplicaChannel, processor)
            return Fleet(some, router, shards, new_channel, is_caught_up, is_shared=config.http.replicas > 1)

        self.name = name
        self.members = members
        self.codec = config.pool.codec
        self.uses_pool = True
        self.seen = SeenPrompts()
        self.router = Router(shards.view, shards.speeds)
        self.admission = Admission(self.router, config)
        self.admission.export(self.name)
        self.meter = ModelMetrics(self.name, lambda: self.admission.num_waiting)
        self.fleet = follow(self.router, only_prefills=False)
        self.fleet.count_queued = lambda: self.admission.num_waiting
        self.fleet.on_heartbeat = self._on_heartbeat
        router = Router(shards.view, shards.speeds)
        self.prefillers = Prefillers(router, follow(router, only_prefills=True), shards, processor, config.pool.dram)
        self.prefillers.fleet.has_other_replicas = self.router.answering
        self.on_max_tokens: Callable[[int], object] = int
        self._processor = processor
        self._attempts: set[Attempt] = set()
        self._num_known = 0
        members.listeners.append(self._on_change)

    async def generate(self, generation: Generation) -> AsyncGenerator[Any, None]:
        """Run one prompt of the current call, and yield vLLM's outputs. Closing this aborts it. Raises ApiError."""
        call = CURRENT_CALL.get()
        generation = self._salted(call, generation)
        pace = TokenTimer(self.meter)
        job = PromptState(
            call, generation, _remembering(generation), Stream(self._processor, generation, pace.note), pace
        )
        prompt = Prompt(len(generation.tokens), job.keys)
        if call.spliced:  # Its KV lies under keys that the router does not follow.
            prompt = Prompt(prompt.num_tokens - call.spliced.num_tokens, lambda info: (), call.spliced.replica)
        attempt = None
        try:
            if call.on_prompt:
                call.on_prompt(len(generation.tokens))
            while True:
                if attempt and job.stream.num_tokens:
                    route = await self._route_to_weights(call, prompt, attempt.weights)
                else:
                    route = await self._route(call, prompt, may_refuse=call.may_be_refused and not job.num_attempts)
                attempt = Attempt(self, job, route)
                self._attempts.add(attempt)
                try:
                    await attempt.begin()
                    while True:
                        output = await job.stream.next()
                        attempt.note(output)
                        yield output
                        if output.finished:
                            return
                except (ConnectionError, ApiError) as error:
                    self._prepare_move(job, attempt, error)
                finally:
                    self._attempts.remove(attempt)
                    attempt.end()
        except ApiError as error:
            call.refusal = error
            raise
        finally:
            call.output_tokens += job.stream.num_tokens
            job.stream.close()

    def info(self, replica: str) -> ReplicaInfo | None:
        found = self.router.replicas.get(replica)
        return found.heartbeat.info if found else None

    def any_info(self) -> ReplicaInfo | None:
        return next((replica.heartbeat.info for replica in self.router.replicas.values()), None)

    def roots(self) -> set[str]:
        return {replica.heartbeat.info.cache.root for replica in self.router.replicas.values()}

    def should_leave(self, attempt: Attempt) -> bool:
        """In an upgrade, another root may be another model, which must not finish this one's sentences."""
        is_leaving = attempt.replica not in self.members.running
        return is_leaving and bool(self.router.answering()) and self.roots() == {attempt.root}

    def estimate_reuse(self, root: str, keys: Sequence[Key], first_chunk: int) -> list[tuple[float, float, float]]:
        return self.router.estimate_reuse(root, keys, first_chunk, time.monotonic())

    async def is_ready(self) -> bool:
        return bool(self.router.answering() or any(each["role"] == "decode" for each in await self.describe()))

    async def describe(self) -> list[dict[str, Any]]:
        """Those that answer."""
        members = self.members.running
        answers = await self.members.ask_all(lambda each: each.call(ReplicaService.describe), DESCRIBE_DEADLINE_S)
        return [
            each | {"role": "prefill" if members[name].only_prefills else "decode"} for name, each in answers.items()
        ]

    def _on_heartbeat(self) -> None:
        if len(self.router.replicas) != self._num_known:
            self._on_change()
        self.admission.dispatch()

    def _on_change(self) -> None:
        """A replica has come or gone."""
        self._num_known = len(self.router.replicas)
        lengths = (replica.heartbeat.info.max_tokens for replica in self.router.replicas.values())
        if shortest := min(filter(None, lengths), default=None):
            self.on_max_tokens(shortest)
        for attempt in filter(self.should_leave, self._attempts):
            attempt.drain()

    def _prepare_move(self, job: PromptState, attempt: Attempt, error: Exception) -> None:
        """Raises ApiError if the prompt cannot go on elsewhere."""
        if isinstance(error, ApiError) and error.status != 503:
            raise error
        if isinstance(error, Drained):
            return attempt.note_move("drained")
        self.fleet.avoid(attempt.replica)
        job.num_failures += 1
        has_ended = job.stream.has_begun and not job.stream.is_running
        if job.call.options.replica or has_ended or job.num_failures == MAX_FAILURES:
            raise ApiError(503, "The replica stopped while it had this request. Retry.") from None
        return attempt.note_move("failed")

    def _salted(self, call: ModelCall, generation: Generation) -> Generation:
        # What an engine has loaded from a pool that is in doubt must not be found in its own cache either.
        source = self.codec if self.uses_pool else "unpooled"
        prompt = {**generation.prompt, "cache_salt": call.salt(source, generation.prompt.get("cache_salt"))}
        use_cache = call.options.cache == "on"
        options = ConnectorOptions(call.tenant, use_cache, self.uses_pool, on_demand=call.options.on_demand)
        return replace(generation, prompt=prompt, options=options)

    async def _route_to_weights(self, call: ModelCall, prompt: Prompt, weights: str) -> Route:
        """In an upgrade, another model must not finish this one's sentences."""
        answering = self.router.answering()
        same = [each for each in answering if each.heartbeat.info.cache.weights == weights]
        if 0 < len(same) < len(answering):
            prompt = prompt._replace(home=min(same, key=lambda each: each.load).id)
        route = await self._route(call, prompt, may_refuse=False)
        if route.replica.heartbeat.info.cache.weights != weights:
            self.admission.end(route)
            raise ApiError(503, "The replica stopped in mid-reply, and the next has other weights. Retry.")
        return route

    async def _route(self, call: ModelCall, prompt: Prompt, *, may_refuse: bool) -> Route:
        name = call.options.replica
        if name is None:
            return await self.admission.route(call.tenant, prompt, call if may_refuse else None)
        if name in self.members.running and self.members.running[name].only_prefills:
            raise ApiError(400, "That replica only computes prompts. Name one that decodes.", "memplane.replica")
        deadline_s = time.monotonic() + DESCRIBE_DEADLINE_S
        while name in self.members.running and time.monotonic() < deadline_s:
            if replica := self.router.replicas.get(name):
                return self.router.assign(prompt, time.monotonic(), [replica])
            await asyncio.sleep(TICK_S)
        raise ApiError(404, "No such replica serves this model. Take an id from /v1/cluster.", "memplane.replica")


def _remembering(generation: Generation) -> Keys:
    by_root: dict[str, list[Key]] = {}

    def keys(info: ReplicaInfo) -> list[Key]:
        if info.cache.root not in by_root:
            by_root[info.cache.root] = generation.chunk_keys(info)
        return by_root[info.cache.root]

    return keys
