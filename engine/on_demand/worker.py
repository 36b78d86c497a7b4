"""The worker's share: it runs the head, and opens and shuts each request's gate.

It wraps two methods that vLLM's CPU and GPU model runners have in common. Only when a step is over does it read
anything back from the device.
"""

import dataclasses
import itertools
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.config import get_layers_from_vllm_config
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from vllm.v1.outputs import AsyncModelRunnerOutput
from vllm.v1.worker.worker_base import WorkerBase

from memplane.engine.on_demand.head import load_head
from memplane.engine.on_demand.ngram_matches import MOST_RECALLED, NUM_MATCH_FEATURES
from memplane.engine.on_demand.settings import GatedOutput, Plan, settings_of
from memplane.kernels.decode_attention import AttentionGate

_TIMED_RUNS = 5


class _Asked(NamedTuple):
    request_ids: list[str]
    rows: Tensor
    thresholds: Tensor


class GatedWorker(WorkerBase):
    """It goes before a platform's worker among a class's bases."""

    def gate_layer(self, layer: Attention, gate: AttentionGate) -> None:
        raise NotImplementedError

    def prepare_attending(self, layers: list[Attention], num_blocks: int) -> tuple[Callable[[], None], int]:
        """A decode step's attention over some of the first `num_blocks` of the cache, and the tokens that it reads."""
        raise NotImplementedError

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        settings = settings_of(self.vllm_config)
        runner = self.model_runner
        head, metadata = load_head(settings.head)
        self._head = head.to(self.device)
        self._plan = Plan()
        self._decides_late = metadata.decides_late
        # The layer itself, since LoRA's wrapper around it knows only whole batches.
        tables = (each for each in runner.model.modules() if isinstance(each, VocabParallelEmbedding))
        self._embed = next(table for table in tables if not isinstance(table, ParallelLMHead))
        self._previous = torch.zeros(runner.max_num_reqs, metadata.hidden_size, device=self.device)
        self._recalled = torch.zeros(runner.max_num_reqs, 1 + MOST_RECALLED, dtype=torch.int32, device=self.device)
        is_local = torch.zeros(runner.max_num_reqs, dtype=torch.int8, device=self.device)
        self._gate = AttentionGate(is_local, settings.window, settings.sinks, self._recalled)
        self._asked: _Asked | None = None
        self._layers = list(get_layers_from_vllm_config(self.vllm_config, Attention).values())
        for layer in self._layers:
            self.gate_layer(layer, self._gate)
        self._prepare_attn = runner.prepare_attn
        runner.prepare_attn = self._set_gates
        self._sample = runner.sample
        runner.sample = self._sample_and_remember

    def execute_model(self, scheduler_output: Any) -> Any:
        self._plan = getattr(scheduler_output, "on_demand", {})  # A warm-up's steps have none.
        return super().execute_model(scheduler_output)

    def sample_tokens(self, grammar_output: Any) -> Any:
        output = super().sample_tokens(grammar_output)
        if self._asked and output is not None:
            output = output.get_output() if isinstance(output, AsyncModelRunnerOutput) else output
            answers = self._gate.is_local_R[self._asked.rows].tolist()
            given = {each.name: getattr(output, each.name) for each in dataclasses.fields(output)}
            output = GatedOutput(**given, local_req_ids=set(itertools.compress(self._asked.request_ids, answers)))
        return output

    @torch.inference_mode()
    def measure_costs(self) -> tuple[float, float]:
        """Those of `Costs`. The replica calls this once, by name."""
        self._gate.is_local_R.zero_()
        attend, num_tokens = self.prepare_attending(self._layers, self.model_runner.kv_cache_config.num_blocks)
        states = self._previous[:8]
        clues = states if self._decides_late else states.new_zeros(len(states), NUM_MATCH_FEATURES)
        return self._least_s(attend) / num_tokens, self._least_s(lambda: self._head(states, states, clues))

    def _set_gates(self, batch: Any) -> Any:
        if self._asked:
            self._gate.is_local_R.zero_()
            self._asked = None
        given = enumerate(map(self._plan.get, batch.req_ids if self._plan else ()))
        if questions := {row: question for row, question in given if question}:
            thresholds, matches = zip(*questions.values(), strict=True)
            rows = torch.tensor(list(questions))
            limits = torch.tensor(thresholds, dtype=torch.float64).float()
            self._asked = _Asked([batch.req_ids[row] for row in questions], *map(self._send, (rows, limits)))
            if self._decides_late:
                self._gate.is_local_R.index_fill_(0, self._asked.rows, 1)
            else:
                features, recalled = zip(*matches, strict=True)
                listed = [[len(places), *places, *[0] * (MOST_RECALLED - len(places))] for places in recalled]
                self._recalled[self._asked.rows] = self._send(torch.tensor(listed, dtype=torch.int32))
                self._judge(self._asked, batch, self._send(torch.tensor(features)))
        return self._prepare_attn(batch)

    def _sample_and_remember(self, hidden: Tensor, batch: Any, grammar: Any) -> Any:
        output, num_sampled, num_rejected = self._sample(hidden, batch, grammar)
        if self._plan:
            final = hidden[batch.logits_indices].float()
            if self._asked and self._decides_late:
                rows = self._asked.rows
                stands = self._judge(self._asked, batch, final[rows])
                # To the runner this is a draft that was rejected: it keeps the request where it was.
                num_sampled[rows] = stands.to(num_sampled.dtype)
                num_rejected[rows] = (~stands).to(num_rejected.dtype)
            self._previous[batch.idx_mapping.long()] = final
        return output, num_sampled, num_rejected

    def _judge(self, asked: _Asked, batch: Any, clues: Tensor) -> Tensor:
        """For which of those rows local attention is enough. Their gates say so too."""
        previous = self._previous[batch.idx_mapping[asked.rows]]
        tokens = batch.input_ids[batch.logits_indices[asked.rows]]
        scores = self._head(previous, self._embed(tokens), clues)
        is_enough = scores.isfinite() & (scores <= asked.thresholds)
        self._gate.is_local_R[asked.rows] = is_enough.to(torch.int8)
        return is_enough

    def _send(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, non_blocking=True)

    def _least_s(self, run: Callable[[], object]) -> float:
        least_s = math.inf
        for _ in range(_TIMED_RUNS):
            began_s = time.perf_counter()
            run()
            if self.device.type == "cuda":
                torch.cuda.synchronize()
            least_s = min(least_s, time.perf_counter() - began_s)
        return least_s
