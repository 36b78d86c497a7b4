"""Runs one vLLM engine, with our connector, for a replica."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator
from typing import Any

from vllm.entrypoints.serve.exception_handling.error_response import create_error_response
from vllm.exceptions import VLLMError
from vllm.inputs import tokens_input
from vllm.sampling_params import RequestOutputKind, SamplingParams
from vllm.v1.engine.async_llm import AsyncLLM

from memplane.engine.adapters import adapter_digest, adapter_requests
from memplane.engine.arguments import engine_config, parse_arguments
from memplane.engine.channel.messages import FAILED, Generation, ReplicaInfo, Tokens
from memplane.engine.config import ModelConfig
from memplane.engine.connector.pool_connector import transfer_config
from memplane.engine.connector.quotes import PURGE_METHOD
from memplane.engine.download import ModelError
from memplane.engine.on_demand.steps import Costs, Tally
from memplane.engine.reuse import REPORT_HEADER, Report
from memplane.kvpool.config import Codec
from memplane.kvpool.rate import Rate
from memplane.wire.errors import ApiError

COALESCE_S = 0.01  # A message to the ingress costs about a millisecond of CPU, so a fast engine's tokens share one.
TIMED_TOKENS = 256  # A shorter prefill says little of the engine's speed.
_NO_HEAD = ApiError(
    400,
    "This model has no recall head; an adapter cannot use its base model's. Leave out `attention`, or train a head "
    "with `memplane oda train` and name it under the model's `on_demand_attention`.",
    "memplane.attention",
)


class EngineHost:
    def __init__(self, model: ModelConfig, codec: Codec, shard_client: str, shard_arguments: dict[str, str]) -> None:
        args = parse_arguments(model)
        self._adapter_requests = adapter_requests(args)
        self._adapters = {request.lora_name: adapter_digest(request, args) for request in self._adapter_requests}
        self._prefill, self._last_first_token_s = Rate(memory_s=20), 0.0
        config = engine_config(model, args, transfer_config(shard_client, shard_arguments, codec))
        self._engine = AsyncLLM.from_vllm_config(config, disable_log_stats=args.disable_log_stats)
        self._on_demand, self.tally = model.on_demand_attention, Tally()
        self._costs: Costs | None = None
        self.max_tokens: int = self._engine.model_config.max_model_len
        self._timed_tokens = min(TIMED_TOKENS, self.max_tokens - 1)
        self._reports: dict[str, asyncio.Future[Report]] = {}
        self._process_outputs = self._engine.output_processor.process_outputs
        self._engine.output_processor.process_outputs = self._collect_reports

    @property
    def is_dead(self) -> bool:
        return self._engine.errored

    @property
    def num_running(self) -> int:
        return self._engine.get_num_unfinished_requests()

    @property
    def tokens_per_s(self) -> float:
        """In prefill."""
        return self._prefill.per_s or 1.0

    @property
    def is_well_timed(self) -> bool:
        return self._prefill.is_known(time.monotonic())

    async def warm_up(self, node: str) -> ReplicaInfo:
        """Prove that the engine answers, and time it."""
        for request in self._adapter_requests:
            try:
                await self._engine.add_lora(request)
            except Exception as error:  # noqa: BLE001 - It comes from another process, as a plain Exception.
                raise ModelError(f"The adapter '{request.lora_name}' did not load: {error}") from None
        config = self._engine.vllm_config
        first = await self._try_prompt(1)
        await self._try_prompt(self._timed_tokens)
        step = await self._try_prompt(1)
        if self._on_demand and self._on_demand.cost_fallback:
            self._costs = Costs(*(await self._engine.collective_rpc("measure_costs"))[0])
        assert first.cache
        return ReplicaInfo(node, first.cache, self._adapters, config.scheduler_config.max_num_seqs, step.prefill_s)

    async def generate(self, call: Generation, *, describe: bool = False) -> AsyncIterator[Tokens | ApiError]:
        """Closing the iterator aborts the request."""
        if call.demand and (not self._on_demand or call.adapter):
            yield _NO_HEAD
            return
        ticket = uuid.uuid4().hex
        params = call.sampling_params
        transfer = {
            "ticket": ticket,
            "tenant": call.tenant,
            "cache": "on" if call.use_cache else "off",
            "adapter": self._adapters.get(call.adapter or ""),
            "holders": list(call.holders),
            "tokens_per_s": self.tokens_per_s,
            "describe": describe,
            "quotes": dict(call.quotes),
            "sources": list(call.sources),
            "on_demand": call.demand and call.demand._replace(costs=self._costs),
            **{name: getattr(call, name) for name in ("use_pool", "pooled_tokens", "scratch_from", "openers", "stash")},
        }
        params.extra_args = {**(params.extra_args or {}), "kv_transfer_params": transfer}
        started = self._reports[ticket] = asyncio.get_running_loop().create_future()
        if call.demand:
            self.tally.open(ticket)
        outputs = self._engine.generate(call.prompt, params, call.request_id, **call.options)
        coming = asyncio.ensure_future(anext(outputs))
        try:
            # A reply that is not streamed has its only output at its end.
            await asyncio.wait([started, coming], return_when=asyncio.FIRST_COMPLETED)
            if report := started.result() if started.done() else None:
                self._time_prefill(report, len(call.tokens) - report.reused.total)
                if params.output_kind == RequestOutputKind.FINAL_ONLY:
                    yield Tokens(None, report)
                    report = None
            output = await coming
            while output:
                output.prompt_token_ids = None  # Or the whole prompt would cross with every token.
                yield Tokens(output, report, self.tally.of(ticket))
                if not output.finished:
                    await asyncio.sleep(COALESCE_S)
                output, report = await anext(outputs, None), None
        except VLLMError as error:
            yield self._refusal(error)
        finally:
            del self._reports[ticket]
            self.tally.close(ticket)
            if not coming.cancel():  # Either way, vLLM aborts the request.
                await outputs.aclose()

    async def purge(self, tags: list[str]) -> None:
        """Evict from the engine's own cache all that follows these versions of capsules."""
        await self._engine.engine_core.call_utility_async(PURGE_METHOD, tags)

    def _refusal(self, error: VLLMError) -> ApiError:
        if isinstance(error.__cause__, OverflowError):
            return ApiError(400, "A number in the request is too large. Lower it.")
        info = create_error_response(error).error
        return ApiError(503 if self.is_dead else info.code, info.message or FAILED.message, info.param)

    def close(self) -> None:
        self._engine.shutdown()

    async def _try_prompt(self, num_tokens: int) -> Report:
        prompt = tokens_input([0] * num_tokens, cache_salt=uuid.uuid4().hex)
        call = Generation(prompt, SamplingParams(max_tokens=1), "warm-up", {}, use_cache=False)
        first, *_ = [message async for message in self.generate(call, describe=True)]
        if isinstance(first, ApiError):
            raise ModelError(f"The engine started but cannot generate: {first.message}")
        assert first.report
        return first.report

    def _time_prefill(self, report: Report, num_tokens: int) -> None:
        now_s = time.monotonic()
        report.prefill_s = now_s - report.scheduled_s
        if num_tokens >= self._timed_tokens:  # Time that prompts share in a batch is counted once.
            self._prefill.add(num_tokens, now_s - max(report.scheduled_s, self._last_first_token_s), now_s)
            self._last_first_token_s = now_s

    def _collect_reports(self, outputs: list[Any], *args: Any, **kwargs: Any) -> Any:
        self.tally.read(outputs)
        for output in outputs:
            if output.prefill_stats and output.trace_headers:
                report = Report.model_validate_json(output.trace_headers[REPORT_HEADER])
                # With n above 1, the first sequence speaks for the request.
                if (started := self._reports.get(report.ticket)) and not started.done():
                    started.set_result(report)
        return self._process_outputs(outputs, *args, **kwargs)
