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
from memplane.engine.on_demand.steps import Costs, Demand, Steps, Tally


class Job(NamedTuple):
    prompt: list[int]
    demand: Demand | None
    sampling: dict[str, Any]
    """Arguments of vLLM's SamplingParams. The default is greedy."""


class Reply(NamedTuple):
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
        self._tally, self._tickets = Tally(), map(str, itertools.count())
        process_outputs = self.llm.output_processor.process_outputs

        def count_and_process(outputs: list[Any], *args: Any, **kwargs: Any) -> Any:
            self._tally.read(outputs)
            return process_outputs(outputs, *args, **kwargs)

        self.llm.output_processor.process_outputs = count_and_process

    def measure_costs(self) -> Costs:
        return Costs(*self.llm.collective_rpc("measure_costs")[0])

    def run(self, jobs: Sequence[Job]) -> list[Reply]:
        tickets = [self._add(job) for job in jobs]
        outputs, ended_s, began_s = dict[str, Any](), dict[str, float](), 0.0
        while self.llm.has_unfinished_requests():
            num_begun = len(outputs)
            for output in self.llm.step():
                outputs[output.request_id], ended_s[output.request_id] = output, time.perf_counter()
            began_s = time.perf_counter() if len(outputs) > num_begun else began_s
        return [self._reply(ticket, outputs[ticket], ended_s[ticket] - began_s) for ticket in tickets]

    def close(self) -> None:
        self.llm.engine_core.shutdown()

    def _add(self, job: Job) -> str:
        ticket = next(self._tickets)
        if job.demand:
            self._tally.open(ticket)
        extra = ConnectorOptions(ticket=ticket, demand=job.demand).as_extra_args() if job.demand else None
        sampling = {"temperature": 0, "output_kind": RequestOutputKind.CUMULATIVE} | job.sampling
        self.llm.add_request(ticket, {"prompt_token_ids": job.prompt}, SamplingParams(**sampling, extra_args=extra))
        return ticket

    def _reply(self, ticket: str, output: Any, decode_s: float) -> Reply:
        first, steps = output.outputs[0], self._tally.of(ticket)
        self._tally.close(ticket)
        logprobs = [row[token].logprob for token, row in zip(first.token_ids, first.logprobs or (), strict=False)]
        return Reply(list(first.token_ids), first.text, logprobs, steps, output.num_cached_tokens, decode_s)
