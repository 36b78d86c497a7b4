"""An ingress's end of the channel to one replica. Token ids come in, a frame for each step, and become text here."""

import logging
import time
import uuid
from collections.abc import Callable
from copy import copy
from typing import Any

from vllm.exceptions import VLLMError
from vllm.v1.engine import EngineCoreOutput, EngineCoreRequest
from vllm.v1.engine.output_processor import OutputProcessor, RequestOutputCollector
from vllm.v1.engine.parallel_sampling import ParentRequest
from vllm.v1.metrics.stats import IterationStats

from memplane.engine.channel.codec import api_error, decode_outputs, encode_request, is_plain
from memplane.engine.channel.messages import Generation
from memplane.engine.channel.server import ReplicaService
from memplane.engine.on_demand.steps import Steps, Tally
from memplane.engine.reuse import Report
from memplane.wire.client import connect
from memplane.wire.connection import Connection
from memplane.wire.errors import ApiError
from memplane.wire.frames import Address
from memplane.wire.methods import exposed

logger = logging.getLogger(__name__)


class Stream:
    """One prompt on one replica. While its reader lags, its outputs are merged into one."""

    def __init__(
        self, generation: Generation, on_report: Callable[[Report], object], on_shortcut: Callable[[int], object]
    ) -> None:
        self.ticket = uuid.uuid4().hex
        self.on_report = on_report
        self.can_move = True
        """It could begin again on another replica."""
        self.outputs = RequestOutputCollector(generation.sampling_params.output_kind, self.ticket)
        self.detokenizer: Any = None
        self._shortcut = generation.shortcut
        self._on_shortcut = on_shortcut
        self._is_awaited = False

    async def next(self) -> Any:
        """A RequestOutput of vLLM's. Raises ApiError, or ConnectionError if the replica is lost."""
        self._is_awaited = True
        try:
            return await self.outputs.get()
        except VLLMError as error:
            raise api_error(error) from None
        finally:
            self._is_awaited = False

    def took_shortcut(self, output: EngineCoreOutput) -> bool:
        """Only while all that came before has been sent."""
        shortcut = self._shortcut
        if not (
            shortcut and self._is_awaited and self.outputs.output is None and shortcut.is_ready and is_plain(output)
        ):
            return False
        self.detokenizer.update(output.new_token_ids, False)
        shortcut.write(self.detokenizer.get_next_output_text(finished=False, delta=True), output.new_token_ids)
        self._on_shortcut(len(output.new_token_ids))
        return True


class ReplicaChannel:
    connection: Connection

    def __init__(self, processor: OutputProcessor) -> None:
        self._processor = processor
        self._streams: dict[str, Stream] = {}
        self._tally = Tally()

    @property
    def is_idle(self) -> bool:
        return not self._streams

    async def open(self, address: Address, secret: bytes) -> None:
        """Raises ConnectionError."""
        self.connection = await connect(address, secret, self)
        self.connection.closed.add_done_callback(lambda _: self.give_up(only_movable=False))

    def generate(
        self,
        generation: Generation,
        work_s: float,
        on_report: Callable[[Report], object],
        on_shortcut: Callable[[int], object],
    ) -> Stream:
        """Follow with `close`. Raises ApiError, ConnectionError.

        `on_report` is called at the first token, and `on_shortcut` with each count of tokens that takes the shortcut.
        """
        if not self.connection.is_open:
            raise ConnectionError("the replica is lost")
        stream = Stream(generation, on_report, on_shortcut)
        self._streams[stream.ticket] = stream
        try:
            request = encode_request(generation)
            self.connection.notify(ReplicaService.generate, stream.ticket, request, generation.options, work_s)
            self._expect(stream, generation)  # Second, so that the engine is already at work.
        except Exception as error:  # noqa: BLE001
            self._abort(stream)
            self.close(stream)
            raise api_error(error) from None
        if generation.options.demand:
            self._tally.open(stream.ticket)
        return stream

    def steps(self, stream: Stream) -> Steps | None:
        """So far, under on-demand attention."""
        return self._tally.of(stream.ticket)

    def close(self, stream: Stream) -> None:
        """If it has not finished, the replica aborts it."""
        del self._streams[stream.ticket]
        self._tally.close(stream.ticket)
        if self._is_running(stream):
            self._abort(stream)

    def give_up(self, *, only_movable: bool) -> None:
        for stream in self._streams.values():
            if stream.can_move or not only_movable:
                self._fail(stream, ConnectionError("the replica is lost"))

    @exposed
    def step(self, packed_outputs: bytes, reports: list[Report], timestamp: float, weight_version: str | None) -> None:
        try:
            outputs = decode_outputs(packed_outputs)
            self._tally.read(outputs)
            streams = self._streams
            outputs = [
                each
                for each in outputs
                if not (each.request_id in streams and streams[each.request_id].took_shortcut(each))
            ]
            stats = IterationStats() if self._processor.collect_stats else None
            processed = self._processor.process_outputs(outputs, timestamp, stats, weight_version=weight_version)
        except Exception:
            logger.exception("A replica's outputs could not be read.")
            self.connection.close()  # Or their requests would wait for ever.
            return
        if processed.reqs_to_abort:
            self.connection.notify(ReplicaService.stop, processed.reqs_to_abort)
        for report in reports:
            if stream := self._streams.get(report.ticket):
                stream.on_report(report)

    @exposed
    def refuse(self, ticket: str, error: ApiError) -> None:
        if stream := self._streams.get(ticket):
            self._fail(stream, error)

    def _expect(self, stream: Stream, generation: Generation) -> None:
        """Make a place for each of its sequences, under the ids that vLLM gives them in the replica."""
        prompt = generation.prompt
        request = EngineCoreRequest(
            request_id=stream.ticket,
            external_req_id=stream.ticket,
            prompt_token_ids=prompt.get("prompt_token_ids"),
            prompt_embeds=prompt.get("prompt_embeds"),
            sampling_params=generation.sampling_params,
            lora_request=generation.arguments.get("lora_request"),
            arrival_time=prompt.get("arrival_time", time.time()),
            mm_features=None,
            pooling_params=None,
            cache_salt=None,
            data_parallel_rank=None,
        )
        if generation.sampling_params.n == 1:
            self._processor.add_request(request, prompt.get("prompt"), None, 0, stream.outputs)
            stream.detokenizer = self._processor.request_states[stream.ticket].detokenizer
            return
        parent = ParentRequest(request)
        for index in range(parent.n):
            child = copy(request)
            child.request_id, child.sampling_params = parent.get_child_info(index)
            self._processor.add_request(child, prompt.get("prompt"), parent, index, stream.outputs)

    def _is_running(self, stream: Stream) -> bool:
        return stream.ticket in self._processor.external_req_ids

    def _fail(self, stream: Stream, error: Exception) -> None:
        if self._is_running(stream):
            self._abort(stream)
            stream.outputs.put(error)

    def _abort(self, stream: Stream) -> None:
        self._processor.abort_requests([stream.ticket], internal=True)
        self.connection.notify(ReplicaService.abort, stream.ticket)
