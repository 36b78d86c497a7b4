"""A model's replicas, as the ingress sees them: a prompt waits its turn, is routed, and may be tried again."""

import asyncio
import math
import time
import uuid
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from ray.exceptions import RayError, RayTaskError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from memplane.cluster.config.schema import Config
from memplane.cluster.routing.fair_queue import FairQueue
from memplane.cluster.routing.fleet import TICK_S, Fleet
from memplane.cluster.routing.router import Prompt, Route, Router
from memplane.cluster.routing.serve_handle import Deployment
from memplane.cluster.routing.shard_watch import ShardWatch
from memplane.cluster.serving.metrics import Meter, Pace
from memplane.cluster.serving.model_call import CURRENT_CALL, ModelCall, Served
from memplane.cluster.serving.seen_prompts import SeenPrompts
from memplane.engine.channel.messages import FAILED, Generation, ReplicaInfo, Tokens
from memplane.kvpool.index.keys import Key
from memplane.wire.errors import ApiError

NO_REPLICA_DEADLINE_S = 120.0  # Long enough for a dead engine to be replaced.
DESCRIBE_DEADLINE_S = 5.0
MAX_ATTEMPTS = 3  # A request that kills engines must not kill them all.
_STOPPED = ApiError(503, "The replica stopped while it had this request. Retry.")
Keys = Callable[[ReplicaInfo], Sequence[Key]]


@dataclass(eq=False)
class _Waiting:
    prompt: Prompt
    since_s: float = field(default_factory=time.monotonic)
    outcome: Route | ApiError | None = None
    is_settled: asyncio.Event = field(default_factory=asyncio.Event)

    def settle(self, outcome: Route | ApiError) -> None:
        self.outcome = outcome
        self.is_settled.set()


class ReplicaSet:
    def __init__(self, name: str, handle: DeploymentHandle, config: Config, shards: ShardWatch) -> None:
        """Call on the ingress's event loop."""
        self.name, self.codec, self._ingress = name, config.pool.codec, uuid.uuid4().hex
        self.uses_pool = True
        self._deployment, self._router = Deployment(handle), Router(shards.view, shards.speeds)
        self._queue: FairQueue[_Waiting] = FairQueue(config.http.max_queued)
        self.seen, self._meter = SeenPrompts(), Meter(name)
        self.fleet = Fleet(self._deployment, self._router, shards, self._ingress, is_shared=config.http.replicas > 1)
        self._tender = asyncio.create_task(self.fleet.run(self._dispatch))

    async def generate(self, generation: Generation) -> AsyncGenerator[Tokens | ApiError, None]:
        """Run one prompt of the current call on a replica. Closing the generator aborts it there."""
        call = CURRENT_CALL.get()
        # What an engine has loaded from a pool that is in doubt must not be found in its own cache either.
        source = self.codec if self.uses_pool else "unpooled"
        prompt = {**generation.prompt, "cache_salt": call.salt(source, generation.prompt.get("cache_salt"))}
        use_cache = call.options.cache == "on"
        generation = replace(generation, prompt=prompt, use_cache=use_cache, tenant=call.tenant, ingress=self._ingress)
        generation.demand, generation.use_pool = call.options.demand, self.uses_pool
        async with aclosing(self._messages(call, generation)) as messages:
            async for message in messages:
                if isinstance(message, ApiError):
                    call.refusal = message
                else:
                    call.note(generation.request_id, message)
                yield message

    def info(self, replica: str) -> ReplicaInfo | None:
        return found.heartbeat.info if (found := self._router.replicas.get(replica)) else None

    def any_info(self) -> ReplicaInfo | None:
        return next((replica.heartbeat.info for replica in self._router.replicas.values()), None)

    def nodes(self) -> dict[str, str | None]:
        """By replica. None for one that has yet to answer."""
        return {name: info.node if (info := self.info(name)) else None for name in self._deployment.replicas}

    def roots(self) -> set[str]:
        return {replica.heartbeat.info.cache.root for replica in self._router.replicas.values()}

    def replays(self, root: str, keys: Sequence[Key], first_chunk: int) -> list[tuple[float, float, float]]:
        return self._router.replays(root, keys, first_chunk, time.monotonic())

    async def call(self, replica: str, method: str, *arguments: object) -> Any:
        return await self._deployment.call(replica, method, *arguments)

    async def is_ready(self) -> bool:
        return bool(self._router.answering() or await self.describe())

    async def describe(self) -> list[dict[str, Any]]:
        """Those that answer."""

        async def ask(replica: str) -> dict[str, Any]:
            async with asyncio.timeout(DESCRIBE_DEADLINE_S):
                return await self._deployment.call(replica, "describe")

        replies = await asyncio.gather(*map(ask, sorted(self._deployment.replicas)), return_exceptions=True)
        return [reply for reply in replies if isinstance(reply, dict)]

    async def _messages(self, call: ModelCall, generation: Generation) -> AsyncGenerator[Tokens | ApiError, None]:
        prompt = Prompt(len(generation.tokens), keys := _remembering(generation))
        if call.spliced:  # Its KV lies under keys that the router does not follow.
            prompt = Prompt(prompt.num_tokens - call.spliced.num_tokens, lambda info: (), call.spliced.replica)
        can_move = call.options.replica is None
        for attempt in range(1, 1 + (MAX_ATTEMPTS if can_move else 1)):
            may_refuse = call.may_be_refused and attempt == 1
            route = await (self._wait_turn(call, prompt, may_refuse) if can_move else self._pin(call, prompt))
            if isinstance(route, ApiError):
                yield route
                return
            call.attempts = max(call.attempts, attempt)
            routed = replace(generation, holders=route.holders, work_s=route.work_s)
            stream = None
            try:
                if call.place:
                    info = route.replica.heartbeat.info
                    routed = await call.place(routed, info, prompt.keys(info))
                stream = self._deployment.generate(route.replica.id, routed)
                pace = self._meter.pace()
                if (first := await self._first_output(call, generation, route, stream, keys, pace)) is _STOPPED:
                    continue
                yield first
                async for message in stream:
                    pace.note(message)
                    yield message
            except (RayError, RayServeException):
                yield _STOPPED
            finally:
                if stream is not None:
                    stream.cancel()
                self._router.end(route, time.monotonic())
                self._dispatch()
            return
        yield _STOPPED

    async def _first_output(
        self, call: ModelCall, generation: Generation, route: Route, stream: Any, keys: Keys, pace: Pace
    ) -> Tokens | ApiError:
        """Until this has come, the request can begin again elsewhere."""
        served, info = None, route.replica.heartbeat.info
        try:
            async with self.fleet.unless_silent(route.replica.id, can_move=call.options.replica is None):
                message: Tokens | ApiError = await anext(stream)
                if isinstance(message, Tokens) and (report := message.report):
                    size, own_keys = info.cache.chunk_tokens, partial(keys, info)
                    report.miss = self.seen.explain(generation, report.miss, size, call.began_s, bool(call.spliced))
                    served = Served(
                        route.replica.id, info.node, report, time.monotonic(), own_keys, len(generation.tokens)
                    )
                    call.served.append(served)
                    call.attainable_tokens += self._meter.note_first_token(served, size, call.began_s)
                    self._router.start(route, time.monotonic())
                    self._dispatch()
                    if call.on_first_token:
                        call.on_first_token(route.replica.id)
                    pace.note(message)
                    if message.output is None:
                        pace.note(message := await anext(stream))
            if not isinstance(message, ApiError) or message.status != _STOPPED.status:
                return message
        except RayTaskError:  # It lives, and any other would fail in the same way.
            return FAILED
        except (TimeoutError, RayError, RayServeException):
            pass
        if served:
            call.served.remove(served)
        route.replica.is_answering = False  # Until its next heartbeat.
        return _STOPPED

    async def _wait_turn(self, call: ModelCall, prompt: Prompt, may_refuse: bool) -> Route | ApiError:
        self._queue.push(call.tenant, waiting := _Waiting(prompt), prompt.num_tokens + 1, call if may_refuse else None)
        self._dispatch()
        for unlucky in self._queue.shed():
            unlucky.settle(self._overloaded())
        try:
            with self._deployment.queued(), self._meter.queued.track_inprogress():
                while waiting.outcome is None:
                    with suppress(TimeoutError):
                        await asyncio.wait_for(waiting.is_settled.wait(), NO_REPLICA_DEADLINE_S)
                    if waiting.outcome is None and not self._router.answering():
                        return ApiError(503, "No replica of this model is running. Retry, and see `memplane status`.")
        except asyncio.CancelledError:
            if isinstance(waiting.outcome, Route):
                self._router.end(waiting.outcome, time.monotonic())
            raise
        finally:
            self._queue.remove(call.tenant, waiting)
        return waiting.outcome

    async def _pin(self, call: ModelCall, prompt: Prompt) -> Route | ApiError:
        name, deadline_s = call.options.replica, time.monotonic() + DESCRIBE_DEADLINE_S
        while name in self._deployment.replicas and time.monotonic() < deadline_s:
            if name and (replica := self._router.replicas.get(name)):
                return self._router.assign(prompt, time.monotonic(), [replica])
            await asyncio.sleep(TICK_S)
        return ApiError(404, "No such replica serves this model. Take an id from /v1/cluster.", "memplane.replica")

    def _dispatch(self) -> None:
        while self._router.has_room(now_s := time.monotonic()) and (waiting := self._queue.pop()):
            waiting.settle(self._router.assign(waiting.prompt, now_s))

    def _overloaded(self) -> ApiError:
        now_s = time.monotonic()
        wait_s = min((replica.wait_s(now_s) for replica in self._router.answering()), default=10)
        wait_s = max([wait_s, *(now_s - waiting.since_s for waiting in self._queue.heads())])
        seconds = min(max(math.ceil(wait_s), 1), 60)
        return ApiError(429, f"Too many requests are waiting for this model. Retry in {seconds} s.", None, seconds)


def _remembering(generation: Generation) -> Keys:
    by_root: dict[str, list[Key]] = {}
    return lambda info: by_root.get(info.cache.root) or by_root.setdefault(info.cache.root, generation.chunk_keys(info))
