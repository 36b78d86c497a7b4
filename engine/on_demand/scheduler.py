"""vLLM's scheduler, which also says who takes a local step, and repeats the steps that the head turned down.

    local step ──▶ head ──▶ at or below the threshold: the token stands
                        └─▶ above it: no token; the next step takes the same input in full, and overwrites its KV

So a step is always one pass of the model, whoever is in the batch.
"""

import math
import random
import time
from dataclasses import dataclass
from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request

from memplane.engine.connector.options import options_of
from memplane.engine.on_demand.cost_model import CostModel
from memplane.engine.on_demand.settings import Plan, settings_of
from memplane.engine.on_demand.steps import STEPS_HEADER, Costs, Demand, write_header


@dataclass
class _Decoding:
    request: Request
    demand: Demand
    rng: random.Random
    ready_at: int | None = None
    """Its count of preemptions when it last gave a token. None while a full step is owed."""
    num_full: int = 0
    num_local: int = 0

    def threshold(self, default: float) -> float:
        if (share := self.demand.forced_share) is None:
            return default if self.demand.threshold is None else self.demand.threshold
        done = self.num_full + self.num_local
        is_due = int((done + 1) * share) > int(done * share) if self.demand.seed is None else self.rng.random() < share
        return -math.inf if is_due else math.inf


class OnDemandScheduler(Scheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._settings = settings_of(self.vllm_config)
        self._cost_model = CostModel(self._settings.local_tokens)
        self._decoding: dict[str, _Decoding] = {}
        self._costs: Costs | None = None
        self._began_s, self._num_attended = 0.0, 0

    def add_request(self, request: Request) -> None:
        options = options_of(request)
        if demand := options.demand:
            self._costs = demand.costs or self._costs
            self._decoding[request.request_id] = _Decoding(request, demand, random.Random(demand.seed))
            # The prompt's KV is exact, and is shared as any other. What follows gets no key, here or in the pool.
            request._block_hasher = None
            limits = request.num_prompt_tokens, options.pooled_tokens
            options.pooled_tokens = min(limit for limit in limits if limit is not None)
        super().add_request(request)

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        step = super().schedule(*args, **kwargs)
        step.on_demand = self._plan(step) if self._decoding else {}
        self._began_s = time.perf_counter()
        return step

    def update_from_output(self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput) -> Any:
        plan: Plan = scheduler_output.on_demand
        num_new, took_s = scheduler_output.total_num_scheduled_tokens, time.perf_counter() - self._began_s
        if plan and self._costs and num_new == len(scheduler_output.num_scheduled_tokens):
            ran_head = any(threshold is not None for threshold in plan.values())
            self._cost_model.note_step(self._costs, num_new, self._num_attended, ran_head, took_s)
        for request_id, tokens in zip(model_runner_output.req_ids, model_runner_output.sampled_token_ids, strict=False):
            if request_id in plan and (each := self._decoding.get(request_id)):
                self._settle(each, was_local=plan[request_id] is not None, has_token=bool(tokens))
        return super().update_from_output(scheduler_output, model_runner_output)

    def _free_request(self, request: Request, *args: Any, **kwargs: Any) -> Any:
        self._decoding.pop(request.request_id, None)
        return super()._free_request(request, *args, **kwargs)

    def _plan(self, step: SchedulerOutput) -> Plan:
        lengths = {name: self.requests[name].num_computed_tokens for name in step.num_scheduled_tokens}
        asking = {name: self._decoding[name] for name in lengths if name in self._decoding}
        far = [name for name in asking if lengths[name] > self._settings.local_tokens]
        self._num_attended = sum(lengths.values())
        far_lengths, num_new = [lengths[name] for name in far], step.total_num_scheduled_tokens
        others_length, has_prefill = self._num_attended - sum(far_lengths), num_new > len(lengths)
        wins = (
            self._costs and not has_prefill and self._cost_model.wins(self._costs, far_lengths, others_length, num_new)
        )
        plan: Plan = dict.fromkeys(asking)
        for name in far:
            each = asking[name]
            if each.ready_at == each.request.num_preemptions and (wins or not each.demand.costs):
                plan[name] = each.threshold(self._settings.threshold)
                self._num_attended -= lengths[name] - self._settings.local_tokens
        return plan

    def _settle(self, each: _Decoding, *, was_local: bool, has_token: bool) -> None:
        request = each.request
        each.ready_at = request.num_preemptions if has_token else None
        if was_local and each.demand.costs:
            self._cost_model.note_verdict(was_full=not has_token)
        if was_local and not has_token:
            request.num_computed_tokens -= 1
        elif has_token:
            each.num_local += was_local
            each.num_full += not was_local and request.num_output_tokens > 0
            counts = write_header(options_of(request).ticket, each.num_full, each.num_local)
            request.trace_headers = {**(request.trace_headers or {}), STEPS_HEADER: counts}
