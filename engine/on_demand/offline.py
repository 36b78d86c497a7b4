"""An engine in this process, with no cluster and no pool, stepped by hand. Benchmarks and tests drive it."""

import itertools
import os
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from vllm.sampling_params import RequestOutputKind, SamplingParams
from vllm.v1.engine.llm_engine import LLMEngine

from memplane.engine.arguments import engine_config, parse_arguments
from memplane.engine.config import ModelConfig
from memplane.engine.connector.options import ConnectorOptions
from memplane.engine.on_demand.steps import OnDemandParams, StepCosts, StepCounter, Steps


class OfflineRequest(NamedTuple):
    prompt: list[int]
    on_demand: OnDemandParams | None
    sampling: dict[str, Any]
    """Arguments of vLLM's SamplingParams. The default is greedy."""


class OfflineReply(NamedTuple):
    tokens: list[int]
    text: str
    logprobs: list[float]
    """Of those tokens, if the job asked."""
    steps: Steps | None
    num_reused: int
    decode_s: float
    """From the step after which every job had a token, to this one's last token."""


class OfflineEngine:
    def __init__(self, model: ModelConfig) -> None:
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        config = engine_config(model, parse_arguments(model), None)
        self.llm = LLMEngine.from_vllm_config(config, disable_log_stats=True)
        self._step_counter = StepCounter()
        self._prompt_ids = map(str, itertools.count())
        process_outputs = self.llm.output_processor.process_outputs

        def count_and_process(outputs: list[Any], *args: Any, **kwargs: Any) -> Any:
            self._step_counter.read(outputs)
            return process_outputs(outputs, *args, **kwargs)

        self.llm.output_processor.process_outputs = count_and_process

    def measure_costs(self) -> StepCosts:
        return StepCosts(*self.llm.collective_rpc("measure_costs")[0])

    def run(self, jobs: Sequence[OfflineRequest]) -> list[OfflineReply]:
        prompt_ids = [self._add(job) for job in jobs]
        outputs = dict[str, Any]()
        ended_s = dict[str, float]()
        began_s = 0.0
        while self.llm.has_unfinished_requests():
            num_begun = len(outputs)
            for output in self.llm.step():
                outputs[output.request_id] = output
                ended_s[output.request_id] = time.perf_counter()
            began_s = time.perf_counter() if len(outputs) > num_begun else began_s
        return [self._reply(prompt_id, outputs[prompt_id], ended_s[prompt_id] - began_s) for prompt_id in prompt_ids]

    def close(self) -> None:
        self.llm.engine_core.shutdown()

    def _add(self, job: OfflineRequest) -> str:
        prompt_id = next(self._prompt_ids)
        if job.on_demand:
            self._step_counter.open(prompt_id)
        extra = (
            ConnectorOptions(prompt_id=prompt_id, on_demand=job.on_demand).as_extra_args() if job.on_demand else None
        )
        sampling = {"temperature": 0, "output_kind": RequestOutputKind.CUMULATIVE} | job.sampling
        self.llm.add_request(prompt_id, {"prompt_token_ids": job.prompt}, SamplingParams(**sampling, extra_args=extra))
        return prompt_id

    def _reply(self, prompt_id: str, output: Any, decode_s: float) -> OfflineReply:
        first = output.outputs[0]
        steps = self._step_counter.of(prompt_id)
        self._step_counter.close(prompt_id)
        logprobs = [row[token].logprob for token, row in zip(first.token_ids, first.logprobs or (), strict=False)]
        return OfflineReply(list(first.token_ids), first.text, logprobs, steps, output.num_cached_tokens, decode_s)
