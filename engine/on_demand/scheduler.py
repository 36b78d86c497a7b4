"""vLLM's scheduler, which also says for whom the head is asked, and counts its answers.

A head of format 1 answers only after a local pass. If it turns that down, the request gets no token, and the next step
takes the same input in full and overwrites its KV. So a step is always one pass of the model, whoever is in the batch.
"""

import math
import random
import time
from array import array
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request

from memplane.engine.connector.options import options_of
from memplane.engine.on_demand.cost_model import CostModel
from memplane.engine.on_demand.ngram_matches import NgramMatches, find_matches
from memplane.engine.on_demand.settings import GateRequest, Plan, Settings, settings_of
from memplane.engine.on_demand.steps import STEPS_HEADER, OnDemandParams, StepCosts, write_header


@dataclass
class _Decoding:
    request: Request
    on_demand: OnDemandParams
    rng: random.Random
    ready_at: int | None = None
    """Its count of preemptions when it last gave a token. None while a full step is owed."""
    num_full: int = 0
    num_local: int = 0
    tokens: "array[int]" = field(default_factory=lambda: array("q"))

    def hear(self, settings: Settings) -> NgramMatches:
        if settings.decides_late:
            return NgramMatches([], [])
        self.tokens.extend(self.request.all_token_ids[len(self.tokens) :])
        matches = find_matches(np.frombuffer(self.tokens, np.int64), settings.window, settings.sinks)
        return matches if self.on_demand.recalls else matches._replace(recalled=[])

    def threshold(self, default: float) -> float:
        if (share := self.on_demand.forced_share) is None:
            return default if self.on_demand.threshold is None else self.on_demand.threshold
        done = self.num_full + self.num_local
        is_due = (
            int((done + 1) * share) > int(done * share) if self.on_demand.seed is None else self.rng.random() < share
        )
        return -math.inf if is_due else math.inf


class OnDemandScheduler(Scheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._settings = settings_of(self.vllm_config)
        self._cost_model = CostModel(self._settings.local_tokens, self._settings.decides_late)
        self._decoding: dict[str, _Decoding] = {}
        self._costs: StepCosts | None = None
        self._began_s = 0.0
        self._lengths = dict[str, int]()

    def add_request(self, request: Request) -> None:
        options = options_of(request)
        if on_demand := options.on_demand:
            self._costs = on_demand.costs or self._costs
            self._decoding[request.request_id] = _Decoding(request, on_demand, random.Random(on_demand.seed))
            # The prompt's KV is exact, and is shared as any other. What follows gets no key, here or in the pool.
            request._block_hasher = None
            limits = request.num_prompt_tokens, options.pooled_tokens
            options.pooled_tokens = min(limit for limit in limits if limit is not None)
        super().add_request(request)

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        step = super().schedule(*args, **kwargs)
        self._began_s = time.perf_counter()
        step.on_demand = self._plan(step) if self._decoding else {}
        return step

    def update_from_output(self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput) -> Any:
        plan: Plan = scheduler_output.on_demand
        num_new = scheduler_output.total_num_scheduled_tokens
        took_s = time.perf_counter() - self._began_s
        local_ids = model_runner_output.local_req_ids if any(plan.values()) else ()
        if plan and self._costs and num_new == len(scheduler_output.num_scheduled_tokens):
            passed_locally = [name for name in plan if plan[name]] if self._settings.decides_late else local_ids
            skipped = sum(self._lengths[name] - self._settings.local_tokens for name in passed_locally)
            num_attended = sum(self._lengths.values()) - skipped
            self._cost_model.note_step(self._costs, num_new, num_attended, any(plan.values()), took_s)
        for request_id, tokens in zip(model_runner_output.req_ids, model_runner_output.sampled_token_ids, strict=False):
            if request_id in plan and (each := self._decoding.get(request_id)):
                self._settle(each, bool(plan[request_id]), is_local=request_id in local_ids, has_token=bool(tokens))
        return super().update_from_output(scheduler_output, model_runner_output)

    def _free_request(self, request: Request, *args: Any, **kwargs: Any) -> Any:
        self._decoding.pop(request.request_id, None)
        return super()._free_request(request, *args, **kwargs)

    def _plan(self, step: SchedulerOutput) -> Plan:
        self._lengths = lengths = {name: self.requests[name].num_computed_tokens for name in step.num_scheduled_tokens}
        asking = {name: self._decoding[name] for name in lengths if name in self._decoding}
        far = [name for name in asking if lengths[name] > self._settings.local_tokens]
        far_lengths = [lengths[name] for name in far]
        num_new = step.total_num_scheduled_tokens
        others_length = sum(lengths.values()) - sum(far_lengths)
        has_prefill = num_new > len(lengths)
        wins = (
            self._costs and not has_prefill and self._cost_model.wins(self._costs, far_lengths, others_length, num_new)
        )
        plan: Plan = dict.fromkeys(asking)
        for name in far:
            each = asking[name]
            if each.ready_at == each.request.num_preemptions and (wins or not each.on_demand.costs):
                plan[name] = GateRequest(each.threshold(self._settings.threshold), each.hear(self._settings))
        return plan

    def _settle(self, each: _Decoding, was_asked: bool, *, is_local: bool, has_token: bool) -> None:
        request = each.request
        each.ready_at = request.num_preemptions if has_token else None
        if was_asked and each.on_demand.costs:
            self._cost_model.note_verdict(was_full=not is_local)
        if was_asked and not has_token:
            request.num_computed_tokens -= 1
        elif has_token:
            each.num_local += is_local
            each.num_full += not is_local and request.num_output_tokens > 0
            counts = write_header(options_of(request).prompt_id, each.num_full, each.num_local)
            request.trace_headers = {**(request.trace_headers or {}), STEPS_HEADER: counts}
