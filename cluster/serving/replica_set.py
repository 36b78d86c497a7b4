"""A model's replicas, as the ingress sees them: a prompt waits its turn, is routed, and may be tried again."""

import asyncio
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from memplane.cluster.config.schema import Config
from memplane.cluster.routing.admission import Admission
from memplane.cluster.routing.fleet import TICK_S, Fleet
from memplane.cluster.routing.router import Prompt, Route, Router
from memplane.cluster.routing.shard_watch import ShardWatch
from memplane.cluster.serving.metrics import Meter, Pace
from memplane.cluster.serving.model_call import CURRENT_CALL, ModelCall, Served
from memplane.cluster.serving.seen_prompts import SeenPrompts
from memplane.engine.channel.messages import Generation, Heartbeat, ReplicaInfo
from memplane.engine.channel.server import ReplicaService
from memplane.engine.connector.options import ConnectorOptions
from memplane.engine.reuse import Report
from memplane.kvpool.index.keys import Key
from memplane.wire.errors import ApiError
from memplane.wire.members import Members

if TYPE_CHECKING:
    from memplane.engine.channel.client import ReplicaChannel

DESCRIBE_DEADLINE_S = 5.0
MAX_ATTEMPTS = 3  # A request that kills engines must not kill them all.
Keys = Callable[[ReplicaInfo], Sequence[Key]]


class ReplicaSet:
    def __init__(
        self,
        name: str,
        members: Members,
        config: Config,
        shards: ShardWatch,
        new_channel: Callable[[], "ReplicaChannel"],
        is_caught_up: Callable[[Heartbeat], Awaitable[bool]],
    ) -> None:
        """Call on the ingress's event loop."""
        self.name = name
        self.members = members
        self.codec = config.pool.codec
        self.uses_pool = True
        self.seen = SeenPrompts()
        self.router = Router(shards.view, shards.speeds)
        self.admission = Admission(self.router, config)
        self.meter = Meter(name, lambda: self.admission.num_waiting)
        is_shared = config.http.replicas > 1
        self.fleet = Fleet(members, self.router, shards, new_channel, is_caught_up, is_shared=is_shared)
        self.fleet.count_queued = lambda: self.admission.num_waiting
        self.fleet.on_heartbeat = self._on_heartbeat
        self.on_max_tokens: Callable[[int], object] = int

    async def generate(self, generation: Generation) -> AsyncGenerator[Any, None]:
        """Run one prompt of the current call, and yield vLLM's outputs. Closing this aborts it. Raises ApiError."""
        call = CURRENT_CALL.get()
        generation = self._salted(call, generation)
        keys = _remembering(generation)
        prompt = Prompt(len(generation.tokens), keys)
        if call.spliced:  # Its KV lies under keys that the router does not follow.
            prompt = Prompt(prompt.num_tokens - call.spliced.num_tokens, lambda info: (), call.spliced.replica)
        try:
            for number in range(1, 1 + (1 if call.options.replica else MAX_ATTEMPTS)):
                route = await self._route(call, prompt, may_refuse=call.may_be_refused and number == 1)
                call.attempts = max(call.attempts, number)
                attempt = _Attempt(self, call, generation, route, keys)
                try:
                    stream = await attempt.begin(prompt)
                    while True:
                        output = await stream.next()
                        attempt.note(output)
                        yield output
                        if output.finished:
                            return
                except (ConnectionError, ApiError) as error:
                    if isinstance(error, ApiError) and error.status != 503:
                        raise
                    if not attempt.withdraw():
                        break
                finally:
                    attempt.end()
            raise ApiError(503, "The replica stopped while it had this request. Retry.")
        except ApiError as error:
            call.refusal = error
            raise

    def info(self, replica: str) -> ReplicaInfo | None:
        found = self.router.replicas.get(replica)
        return found.heartbeat.info if found else None

    def any_info(self) -> ReplicaInfo | None:
        return next((replica.heartbeat.info for replica in self.router.replicas.values()), None)

    def roots(self) -> set[str]:
        return {replica.heartbeat.info.cache.root for replica in self.router.replicas.values()}

    def replays(self, root: str, keys: Sequence[Key], first_chunk: int) -> list[tuple[float, float, float]]:
        return self.router.replays(root, keys, first_chunk, time.monotonic())

    async def is_ready(self) -> bool:
        return bool(self.router.answering() or await self.describe())

    async def describe(self) -> list[dict[str, Any]]:
        """Those that answer."""
        answers = await self.members.ask_all(lambda each: each.call(ReplicaService.describe), DESCRIBE_DEADLINE_S)
        return list(answers.values())

    def _on_heartbeat(self) -> None:
        lengths = (replica.heartbeat.info.max_tokens for replica in self.router.replicas.values())
        if shortest := min(filter(None, lengths), default=None):
            self.on_max_tokens(shortest)
        self.admission.dispatch()

    def _salted(self, call: ModelCall, generation: Generation) -> Generation:
        # What an engine has loaded from a pool that is in doubt must not be found in its own cache either.
        source = self.codec if self.uses_pool else "unpooled"
        prompt = {**generation.prompt, "cache_salt": call.salt(source, generation.prompt.get("cache_salt"))}
        use_cache = call.options.cache == "on"
        options = ConnectorOptions(call.tenant, use_cache, self.uses_pool, demand=call.options.demand)
        return replace(generation, prompt=prompt, options=options)

    async def _route(self, call: ModelCall, prompt: Prompt, *, may_refuse: bool) -> Route:
        name = call.options.replica
        if name is None:
            return await self.admission.route(call.tenant, prompt, call if may_refuse else None)
        deadline_s = time.monotonic() + DESCRIBE_DEADLINE_S
        while name in self.members.running and time.monotonic() < deadline_s:
            if replica := self.router.replicas.get(name):
                return self.router.assign(prompt, time.monotonic(), [replica])
            await asyncio.sleep(TICK_S)
        raise ApiError(404, "No such replica serves this model. Take an id from /v1/cluster.", "memplane.replica")


class _Attempt:
    """One prompt on the replica that was chosen for it."""

    def __init__(self, model: ReplicaSet, call: ModelCall, generation: Generation, route: Route, keys: Keys) -> None:
        self._model = model
        self._call = call
        self._generation = generation
        self._route = route
        self._keys = keys
        self._info = route.replica.heartbeat.info
        self._pace = Pace(model.meter)
        self._channel: ReplicaChannel | None = None
        self._served: Served | None = None
        self._is_counted = False
        self._has_output = False

    async def begin(self, prompt: Prompt) -> Any:
        """Returns its Stream."""
        call = self._call
        keys = prompt.keys(self._info)
        generation = self._generation.with_options(holders=self._route.holders, keys=b"".join(keys))
        if call.place:
            generation = await call.place(generation, self._info, keys)
        channel = self._model.fleet.channel(self._route.replica.id)
        self._stream = channel.generate(generation, self._route.work_s, self._on_first_token, self._pace.note)
        self._stream.can_move = call.options.replica is None
        self._channel = channel
        return self._stream

    def note(self, output: Any) -> None:
        self._has_output = True
        self._stream.can_move = False
        self._pace.note(max([len(each.token_ids) for each in output.outputs], default=0))
        if self._call.generated is not None:
            self._call.generated += output.outputs[0].token_ids
        if self._call.options.demand and self._channel and (steps := self._channel.steps(self._stream)):
            self._call.steps[self._stream.ticket] = steps

    def withdraw(self) -> bool:
        """Its replica is lost. Returns whether it can begin again: not once its client may have seen a token."""
        self._model.fleet.avoid(self._route.replica.id)
        if self._served and not self._has_output:
            self._call.served.remove(self._served)
        return not self._has_output

    def end(self) -> None:
        if self._channel:
            self._channel.close(self._stream)
        self._model.admission.end(self._route)
        self._count()

    def _on_first_token(self, report: Report) -> None:
        now_s = time.monotonic()
        replica = self._route.replica.id
        keys = partial(self._keys, self._info)
        self._served = Served(replica, self._info, report, now_s, keys, len(self._generation.tokens))
        self._call.served.append(self._served)
        self._pace.start(now_s)
        self._model.router.start(self._route, now_s)
        asyncio.get_running_loop().call_soon(self._count)  # By then, the token has left.

    def _count(self) -> None:
        if self._is_counted or self._served is None:
            return
        self._is_counted = True
        call = self._call
        report = self._served.report
        size = self._info.cache.chunk_tokens
        self._model.admission.dispatch()
        report.miss = self._model.seen.explain(self._generation, report.miss, size, call.began_s, bool(call.spliced))
        call.attainable_tokens += self._model.meter.note_first_token(self._served, size, call.began_s)
        if call.on_first_token:
            call.on_first_token(self._served.replica)


def _remembering(generation: Generation) -> Keys:
    by_root: dict[str, list[Key]] = {}

    def keys(info: ReplicaInfo) -> list[Key]:
        if info.cache.root not in by_root:
            by_root[info.cache.root] = generation.chunk_keys(info)
        return by_root[info.cache.root]

    return keys
