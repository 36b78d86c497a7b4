"""One vLLM engine with our connector. It checks and runs requests, and hands on each step's outputs untouched."""

import asyncio
import logging
import time
import uuid
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Protocol

import msgspec
import psutil
from vllm.inputs import tokens_input
from vllm.sampling_params import RequestOutputKind, SamplingParams
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.exceptions import EngineDeadError

from memplane.engine.adapters import adapter_digest, adapter_requests
from memplane.engine.arguments import engine_config, parse_arguments
from memplane.engine.channel.codec import api_error, is_plain
from memplane.engine.channel.messages import PROMPT_ID_CHARS, Generation, ReplicaInfo
from memplane.engine.channel.step_metrics import StepMetrics
from memplane.engine.config import ModelConfig
from memplane.engine.connector.capsule_blocks import PURGE_METHOD
from memplane.engine.connector.options import ConnectorOptions
from memplane.engine.connector.pool_connector import transfer_config
from memplane.engine.download import ModelError
from memplane.engine.on_demand.steps import StepCosts, StepCounter
from memplane.engine.reuse import REPORT_HEADER, Report
from memplane.kvpool.config import Codec
from memplane.kvpool.link import LocalShard
from memplane.kvpool.rate import Rate
from memplane.wire.errors import ApiError

logger = logging.getLogger(__name__)
TIMED_TOKENS = 256  # A shorter prefill says little of the engine's speed.
HELD_TOKENS = 64  # So that a reply which nobody reads yet loses little when it moves.
STALL_S = 0.25
_NO_HEAD = (
    "This model has no recall head; an adapter cannot use its base model's. Leave out `attention`, or train a head "
    "with `memplane oda train` and name it under the model's `on_demand_attention`."
)


class OutputListener(Protocol):
    def on_step(self, outputs: list[EngineCoreOutput], reports: list[Report], step: EngineCoreOutputs) -> None:
        """With the reports of the requests whose first token is among these outputs."""

    def on_end(self, prompt_id: str) -> None: ...


@dataclass(slots=True)
class _Running:
    listener: OutputListener | None
    num_tokens: int
    is_awaited_whole: bool = False
    """Nobody reads its tokens before its end, so they are sent a few at a time."""
    report: Report | None = None
    held: dict[str, list[int]] = field(default_factory=dict)
    """By sequence."""

    def has_room(self, sequence: str) -> bool:
        return len(self.held.get(sequence, ())) < HELD_TOKENS


class Engine:
    def __init__(self, model: ModelConfig, codec: Codec, shard: LocalShard) -> None:
        """Call on the event loop."""
        args = parse_arguments(model)
        config = engine_config(model, args, transfer_config(shard, codec))
        self._llm = AsyncLLM.from_vllm_config(
            config, disable_log_stats=args.disable_log_stats, enable_log_requests=args.enable_log_requests
        )
        self.adapters = {request.lora_name: request for request in adapter_requests(args)}
        self.max_tokens: int = self._llm.model_config.max_model_len
        self.step_counter = StepCounter()
        self.prefill_rate = Rate(memory_s=20)
        self._digests = {name: adapter_digest(request, args) for name, request in self.adapters.items()}
        self._on_demand = model.on_demand_attention
        self._costs: StepCosts | None = None
        self._running: dict[str, _Running] = {}
        self._timed_tokens = min(TIMED_TOKENS, self.max_tokens - 1)
        self._last_first_token_s = 0.0
        self._last_step_s = 0.0
        self._processes: list[psutil.Process] = []
        self._probe: asyncio.Task[object] | None = None

        # vLLM's output processor stays, to count for its metrics. The text is made in the ingress, under the same ids.
        self._outputs = self._llm.output_processor
        self._outputs.tokenizer = None
        self._metrics = StepMetrics(self._llm)
        self._llm.input_processor.assign_request_id = _keep_request_id
        self._llm.output_handler.cancel()
        self._llm.output_handler = asyncio.create_task(self._follow_steps())

    @property
    def num_running(self) -> int:
        return self._llm.get_num_unfinished_requests()

    @property
    def _is_probed(self) -> bool:
        return self._probe is not None and not self._probe.done()

    async def until_dead(self) -> None:
        await asyncio.wait([self._llm.output_handler])

    async def until_unfrozen(self) -> None:
        """A step may take any time, but an engine that has work and uses no CPU at all is frozen.

        It is then given a call to answer, or it would seem well again as soon as its requests had moved.
        """
        while (self._running or self._is_probed) and time.monotonic() - self._last_step_s > STALL_S:
            before = self._cpu_times()
            await asyncio.sleep(STALL_S)
            if self._cpu_times() != before:
                return
            if self._running and not self._is_probed:
                self._probe = asyncio.create_task(self._llm.engine_core.get_supported_tasks_async())

    async def warm_up(self, node: str) -> ReplicaInfo:
        """Prove that the engine answers, and time it."""
        for name, request in self.adapters.items():
            try:
                await self._llm.add_lora(request)
            except Exception as error:  # noqa: BLE001 - It comes from another process, as a plain Exception.
                raise ModelError(f"The adapter '{name}' did not load: {error}") from None
        try:
            first = await self._try_prompt(1)
            await self._try_prompt(self._timed_tokens)
            step = await self._try_prompt(1)
        except ApiError as error:
            raise ModelError(f"The engine started but cannot generate: {error.message}") from None
        if self._on_demand and self._on_demand.cost_fallback:
            self._costs = StepCosts(*(await self._llm.collective_rpc("measure_costs"))[0])
        assert first.cache
        for core in self._llm.engine_core.resources.engine_manager.processes:
            self._processes += [psutil.Process(core.pid), *psutil.Process(core.pid).children(recursive=True)]
        max_num_seqs = self._llm.vllm_config.scheduler_config.max_num_seqs
        return ReplicaInfo(node, first.cache, self._digests, max_num_seqs, step.prefill_s, self.max_tokens)

    async def add(self, prompt_id: str, generation: Generation, listener: OutputListener) -> None:
        """Raises ApiError."""
        params = generation.sampling_params
        is_awaited_whole = params.output_kind == RequestOutputKind.FINAL_ONLY and not params.stop
        num_tokens = len(generation.tokens) + len(generation.options.reply)
        await self._add(prompt_id, generation, _Running(listener, num_tokens, is_awaited_whole))

    async def prefill(self, generation: Generation) -> Report:
        """Run a prompt of the replica's own. Raises ApiError."""
        running = _Running(None, len(generation.tokens))
        outputs = await self._add(uuid.uuid4().hex, generation, running)
        try:
            await outputs.get()
        except Exception as error:  # noqa: BLE001
            raise api_error(error) from None
        assert running.report
        return running.report

    async def abort(self, prompt_id: str) -> None:
        if self._end(prompt_id):
            await self._llm.abort(prompt_id, internal=True)

    async def stop(self, sequences: list[str]) -> None:
        """These have reached a stop string, which only the ingress can see."""
        for sequence in sequences:
            self._metrics.count_stopped(sequence)
            self._end_if_finished(sequence[-PROMPT_ID_CHARS:])
        await self._llm.engine_core.abort_requests_async(sequences)

    async def purge(self, tags: list[str]) -> None:
        """Evict from the engine's own cache all that follows these versions of capsules."""
        await self._llm.engine_core.call_utility_async(PURGE_METHOD, tags)

    def close(self, grace_s: float | None = None) -> None:
        """The engine's process is killed if it has not ended after `grace_s`. None leaves that time to vLLM."""
        self._llm.shutdown(grace_s)

    async def _add(self, prompt_id: str, generation: Generation, running: _Running) -> Any:
        options = generation.options
        if options.on_demand:
            if not self._on_demand or generation.adapter:
                raise ApiError(400, _NO_HEAD, "memplane.attention")
            options.on_demand = options.on_demand._replace(costs=self._costs)
            self.step_counter.open(prompt_id)
        options.prompt_id = prompt_id
        options.adapter = self._digests.get(generation.adapter or "")
        if not options.is_handed_over:
            options.tokens_per_s = self.prefill_rate.per_s or 1.0
        params = generation.sampling_params
        params.extra_args = {**(params.extra_args or {}), **options.as_extra_args()}
        params.output_kind = RequestOutputKind.FINAL_ONLY
        self._running[prompt_id] = running
        try:
            return await self._llm.add_request(prompt_id, generation.prompt, params, **generation.arguments)
        except Exception as error:
            await self.abort(prompt_id)
            refusal = ApiError(503, "The engine has died. Retry.") if self._llm.errored else api_error(error)
            if refusal.status == 500:
                logger.exception("The engine did not take a request.")
            raise refusal from None

    async def _follow_steps(self) -> None:
        try:
            while True:
                step = await self._llm.engine_core.get_output_async()
                self._last_step_s = time.monotonic()
                self._hand_on(step)
                self.step_counter.read(step.outputs)
                self._metrics.count(step)
                for output in step.outputs:
                    if output.finish_reason is not None:
                        self._end_if_finished(output.request_id[-PROMPT_ID_CHARS:])
        except Exception as error:
            if not isinstance(error, EngineDeadError):
                logger.exception("The engine's outputs could not be handed on.")
            self._outputs.propagate_error(error)

    def _hand_on(self, step: EngineCoreOutputs) -> None:
        outputs: dict[OutputListener, list[EngineCoreOutput]] = defaultdict(list)
        reports: dict[OutputListener | None, list[Report]] = defaultdict(list)
        for output in step.outputs:
            running = self._running.get(output.request_id[-PROMPT_ID_CHARS:])
            if running is None:
                continue
            # With n above 1, the first sequence speaks for the request.
            if running.report is None and output.trace_headers and REPORT_HEADER in output.trace_headers:
                running.report = self._timed_report(output.trace_headers[REPORT_HEADER], running.num_tokens)
                reports[running.listener].append(running.report)
            elif running.is_awaited_whole and is_plain(output) and running.has_room(output.request_id):
                running.held.setdefault(output.request_id, []).extend(output.new_token_ids)
                continue
            if running.held:
                token_ids = running.held.pop(output.request_id, []) + output.new_token_ids
                output = msgspec.structs.replace(output, new_token_ids=token_ids)
            if running.listener:
                outputs[running.listener].append(output)
        for listener, own in outputs.items():
            listener.on_step(own, reports[listener], step)

    def _timed_report(self, header: str, num_prompt_tokens: int) -> Report:
        report = Report.model_validate_json(header)
        now_s = time.monotonic()
        report.prefill_s = now_s - report.scheduled_s
        num_tokens = num_prompt_tokens - report.reused.total
        if num_tokens >= self._timed_tokens:  # Time that prompts share in a batch is counted once.
            self.prefill_rate.add(num_tokens, now_s - max(report.scheduled_s, self._last_first_token_s), now_s)
            self._last_first_token_s = now_s
        return report

    def _cpu_times(self) -> list[object]:
        times: list[object] = []
        for process in self._processes:
            with suppress(psutil.NoSuchProcess):
                times.append(process.cpu_times())
        return times

    def _end_if_finished(self, prompt_id: str) -> None:
        if prompt_id not in self._outputs.external_req_ids:
            self._end(prompt_id)

    def _end(self, prompt_id: str) -> bool:
        running = self._running.pop(prompt_id, None)
        self.step_counter.close(prompt_id)
        if running and running.listener:
            running.listener.on_end(prompt_id)
        return running is not None

    async def _try_prompt(self, num_tokens: int) -> Report:
        prompt = tokens_input([0] * num_tokens, cache_salt=uuid.uuid4().hex)
        options = ConnectorOptions(use_cache=False, describe=True)
        return await self.prefill(Generation(prompt, SamplingParams(max_tokens=1), {}, options))


def _keep_request_id(request: Any) -> None:
    request.external_req_id = request.request_id
