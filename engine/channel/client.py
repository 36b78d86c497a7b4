"""An ingress's end of the channel to one replica. Token ids come in, a frame for each step, and go to their streams."""

import logging
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field

from vllm.v1.engine import EngineCoreOutput
from vllm.v1.engine.output_processor import OutputProcessor
from vllm.v1.metrics.stats import IterationStats

from memplane.engine.channel.codec import api_error, decode_outputs, encode_request
from memplane.engine.channel.messages import PROMPT_ID_CHARS, Generation
from memplane.engine.channel.server import ReplicaService
from memplane.engine.channel.stream import Stream
from memplane.engine.on_demand.steps import StepCounter, Steps
from memplane.engine.reuse import Report
from memplane.wire.client import connect
from memplane.wire.connection import Connection
from memplane.wire.errors import ApiError
from memplane.wire.frames import Address
from memplane.wire.methods import exposed

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class ReplicaRequest:
    """One replica's work on a stream."""

    stream: Stream
    on_report: Callable[[Report], object]
    """Called at the first token of each prompt id."""
    can_move: bool
    prompt_ids: dict[str, str] = field(default_factory=dict)
    """With the id that the stream has for each. After a move, every sequence has a prompt id of its own."""


class ReplicaChannel:
    connection: Connection

    def __init__(self, processor: OutputProcessor) -> None:
        """All the channels of a model share `processor`, so that a stream keeps its state when it moves."""
        self._processor = processor
        self._runs: dict[str, ReplicaRequest] = {}  # By prompt id.
        self._step_counter = StepCounter()

    @property
    def is_idle(self) -> bool:
        return not self._runs

    async def open(self, address: Address, secret: bytes) -> None:
        """Raises ConnectionError."""
        self.connection = await connect(address, secret, self)
        self.connection.closed.add_done_callback(lambda _: self.give_up(only_movable=False))

    def start(self, run: ReplicaRequest, generation: Generation, work_s: float) -> None:
        """Begin its stream, or go on with it. Follow with `end`, whatever happens. Raises ApiError, ConnectionError."""
        if not self.connection.is_open:
            raise ConnectionError("the replica is lost")
        stream = run.stream
        try:
            if stream.has_begun:
                for sequence, remainder in stream.remainders(generation).items():
                    self._send(run, uuid.uuid4().hex, sequence, remainder, work_s)
                    work_s = 0  # They share the prompt.
            else:
                self._send(run, stream.prompt_id, stream.prompt_id, generation, work_s)
                stream.begin()  # Second, so that the engine is already at work.
        except Exception as error:  # noqa: BLE001
            for prompt_id in run.prompt_ids:
                self.connection.notify(ReplicaService.abort, prompt_id)
            raise api_error(error) from None

    def steps(self, run: ReplicaRequest) -> dict[str, Steps]:
        """So far, by prompt id, under on-demand attention."""
        return {prompt_id: steps for prompt_id in run.prompt_ids if (steps := self._step_counter.of(prompt_id))}

    def end(self, run: ReplicaRequest) -> None:
        """If it has not finished, the replica aborts it. Nothing more of it reaches its stream."""
        for prompt_id in run.prompt_ids:
            if self._runs.pop(prompt_id, None):
                self._step_counter.close(prompt_id)
                if run.stream.is_running:
                    self.connection.notify(ReplicaService.abort, prompt_id)

    def interrupt(self, run: ReplicaRequest, error: Exception) -> None:
        if run.stream.is_running and self._runs.keys() & run.prompt_ids:
            self.end(run)
            run.stream.interrupt(error)

    def give_up(self, *, only_movable: bool) -> None:
        for run in set(self._runs.values()):
            if run.can_move or not only_movable:
                self.interrupt(run, ConnectionError("the replica is lost"))

    @exposed
    def step(self, packed_outputs: bytes, reports: list[Report], timestamp: float, weight_version: str | None) -> None:
        try:
            outputs = decode_outputs(packed_outputs)
            self._step_counter.read(outputs)
            own_ids = {}
            unsent: list[EngineCoreOutput] = []
            for output in outputs:
                own_id = output.request_id
                if run := self._runs.get(own_id[-PROMPT_ID_CHARS:]):
                    output.request_id = run.prompt_ids.get(own_id, own_id)
                    if not run.stream.took_shortcut(output):
                        own_ids[output.request_id] = own_id
                        unsent.append(output)
            stats = IterationStats() if self._processor.collect_stats else None
            processed = self._processor.process_outputs(unsent, timestamp, stats, weight_version=weight_version)
        except Exception:
            logger.exception("A replica's outputs could not be read.")
            for run in set(self._runs.values()):  # A stream's state is in doubt, so none can go on.
                self.interrupt(run, ApiError(500, "The replica's outputs could not be read. Retry."))
            return
        if processed.reqs_to_abort:
            self.connection.notify(ReplicaService.stop, [own_ids[each] for each in processed.reqs_to_abort])
        for report in reports:
            if run := self._runs.get(report.prompt_id):
                run.on_report(report)

    @exposed
    def refuse(self, prompt_id: str, error: ApiError) -> None:
        if run := self._runs.get(prompt_id):
            self.interrupt(run, error)

    def _send(self, run: ReplicaRequest, prompt_id: str, sequence: str, generation: Generation, work_s: float) -> None:
        self.connection.notify(
            ReplicaService.generate, prompt_id, encode_request(generation), generation.options, work_s
        )
        run.prompt_ids[prompt_id] = sequence
        self._runs[prompt_id] = run
        if generation.options.on_demand:
            self._step_counter.open(prompt_id)
