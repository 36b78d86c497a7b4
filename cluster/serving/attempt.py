"""One prompt on the replica that was chosen for it, and the account of its first token there."""

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from memplane.cluster.routing.router import Route
from memplane.cluster.serving.metrics import TokenTimer
from memplane.cluster.serving.model_call import ModelCall, ServedPrompt
from memplane.cluster.serving.request_record import Move
from memplane.engine.channel.client import ReplicaChannel, ReplicaRequest
from memplane.engine.channel.messages import Generation, ReplicaInfo
from memplane.engine.channel.stream import Stream
from memplane.engine.reuse import Report
from memplane.kvpool.index.keys import Key

if TYPE_CHECKING:
    from memplane.cluster.serving.replica_set import ReplicaSet


class Drained(ConnectionError):
    """Its replica is leaving, through no fault of the request's."""


@dataclass
class PromptState:
    """One prompt of a call, through all its attempts."""

    call: ModelCall
    generation: Generation
    keys: Callable[[ReplicaInfo], Sequence[Key]]
    stream: Stream
    pace: TokenTimer
    num_attempts: int = 0
    num_failures: int = 0
    served: ServedPrompt | None = None
    move: Move | None = None
    """The latest."""
    last_node: str | None = None
    """Of the replica that it has left."""


class Attempt:
    def __init__(self, model: "ReplicaSet", job: PromptState, route: Route) -> None:
        """Follow with `end`."""
        self.replica = route.replica.id
        self.root = route.replica.heartbeat.info.cache.root
        self.weights = route.replica.heartbeat.info.cache.weights
        job.num_attempts += 1
        job.call.attempts = max(job.call.attempts, job.num_attempts)
        self._model = model
        self._job = job
        self._route = route
        self._info = route.replica.heartbeat.info
        self._run = ReplicaRequest(job.stream, self._on_first_token, can_move=job.call.options.replica is None)
        self._channel: ReplicaChannel | None = None
        self._prefill: Report | None = None
        self._has_first_token = False
        self._uncounted: ServedPrompt | None = None

    async def begin(self) -> None:
        """Raises ApiError, ConnectionError."""
        job = self._job
        keys = job.keys(self._info) if not job.call.spliced else ()
        holders = [job.last_node, *self._route.holders]  # That node has the reply's KV, which no router follows yet.
        nodes = [node for node in dict.fromkeys(holders) if node and node != self._info.node]
        generation = job.generation.with_options(holders=nodes, keys=b"".join(keys))
        if job.call.place:
            generation = await job.call.place(generation, self._info, keys)
        work_s = self._route.work_s
        prefillers = self._model.prefillers
        if self._run.can_move and prefillers.should_take(generation, keys, self._route):
            self._model.router.start(self._route, time.monotonic())  # That work is no longer in this replica's queue.
            self._model.admission.dispatch()
            if handover := await prefillers.prefill(generation, keys, self._route):
                generation = handover.generation
                self._prefill = handover.report
                job.call.prefill_replica = handover.replica
                work_s = 0
        if self._run.can_move and self._model.should_leave(self):  # Its drain began during one of those waits.
            raise Drained
        self._channel = self._model.fleet.channel(self.replica)
        self._channel.start(self._run, generation, work_s)
        if self._prefill:
            job.stream.count_as_cached(self._prefill.reused.total)

    def note(self, output: Any) -> None:
        call = self._job.call
        self._job.pace.note(max([len(each.token_ids) for each in output.outputs], default=0))
        if call.generated is not None:
            call.generated += output.outputs[0].token_ids
        if call.options.on_demand and self._channel:
            call.steps |= self._channel.steps(self._run)

    def drain(self) -> None:
        """Have it move, if it can."""
        if self._channel and self._run.can_move:
            self._channel.interrupt(self._run, Drained())

    def note_move(self, cause: Literal["failed", "drained"]) -> None:
        job = self._job
        job.last_node = self._info.node
        job.move = Move(replica=self.replica, cause=cause, created=time.time(), at_token=job.stream.num_tokens)
        job.call.moves.append(job.move)
        self._model.meter.moves[cause].inc()

    def end(self) -> None:
        if self._channel:
            self._channel.end(self._run)
        self._model.admission.end(self._route)
        self._count()

    def _on_first_token(self, report: Report) -> None:
        if self._has_first_token:
            return
        self._has_first_token = True
        now_s = time.monotonic()
        job = self._job
        self._model.router.start(self._route, now_s)
        if self._prefill:
            report = _after_handover(self._prefill, report)
        self._model.admission.note_reuse(self._route, report.reused.total)
        if job.move:
            job.move.reused = report.reused
        keys = partial(job.keys, self._info)
        if first := job.served:  # The reply keeps its first account, and names where its KV is now.
            account = first.report.model_copy(
                update={"prompt_id": report.prompt_id, "exact": first.report.exact and report.exact}
            )
            job.served = first._replace(replica=self.replica, info=self._info, report=account, chunk_keys=keys)
            job.call.served = [job.served if each is first else each for each in job.call.served]
            return
        job.served = ServedPrompt(self.replica, self._info, report, now_s, keys, len(job.generation.tokens))
        job.call.served.append(job.served)
        job.pace.start(now_s)
        self._uncounted = job.served
        asyncio.get_running_loop().call_soon(self._count)  # By then, the token has left.

    def _count(self) -> None:
        served = self._uncounted
        if served is None:
            return
        self._uncounted = None
        call = self._job.call
        report = served.report
        size = self._info.cache.chunk_tokens
        self._model.admission.dispatch()
        report.miss = self._model.seen.explain(self._job.generation, report.miss, size, call)
        call.attainable_tokens += self._model.meter.note_first_token(served, size, call.began_s)
        if call.on_first_token:
            call.on_first_token(served.replica)


def _after_handover(prefill: Report, decode: Report) -> Report:
    """What one replica has just computed for another is no reuse."""
    changes = {
        "reused": prefill.reused,
        "miss": prefill.miss,
        "exact": prefill.exact and decode.exact,
        "load_s": prefill.load_s + decode.load_s,
        "prefill_s": prefill.prefill_s + decode.prefill_s,
    }
    return decode.model_copy(update=changes)
