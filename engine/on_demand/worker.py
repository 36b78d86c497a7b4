"""The worker's share: it opens and shuts each request's gate, runs the head, and withholds tokens that it turns down.

It wraps two methods that vLLM's CPU and GPU model runners have in common, and reads nothing back from the device.
"""

import math
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_layers_from_vllm_config
from vllm.model_executor.layers.attention import Attention
from vllm.v1.worker.worker_base import WorkerBase

from memplane.engine.on_demand.head import load_head
from memplane.engine.on_demand.settings import Plan, settings_of
from memplane.kernels.decode_attention import Gate

_TIMED_RUNS = 5


class GatedWorker(WorkerBase):
    """It goes before a platform's worker among a class's bases."""

    def gate_layer(self, layer: Attention, gate: Gate) -> None:
        raise NotImplementedError

    def prepare_attending(self, layers: list[Attention], num_blocks: int) -> tuple[Callable[[], None], int]:
        """A decode step's attention over some of the first `num_blocks` of the cache, and the tokens that it reads."""
        raise NotImplementedError

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        settings, runner = settings_of(self.vllm_config), self.model_runner
        head, card = load_head(settings.head)
        self._head, self._plan = head.to(self.device), Plan()
        self._previous = torch.zeros(runner.max_num_reqs, card.hidden_size, device=self.device)
        self._gate = Gate(torch.zeros(runner.max_num_reqs, dtype=torch.int8, device=self.device), *settings[1:3])
        self._local_rows: Tensor | None = None
        self._layers = list(get_layers_from_vllm_config(self.vllm_config, Attention).values())
        for layer in self._layers:
            self.gate_layer(layer, self._gate)
        self._prepare_attn, runner.prepare_attn = runner.prepare_attn, self._set_gates
        self._sample, runner.sample = runner.sample, self._judge_and_sample

    def execute_model(self, scheduler_output: Any) -> Any:
        self._plan = getattr(scheduler_output, "on_demand", {})  # A warm-up's steps have none.
        return super().execute_model(scheduler_output)

    @torch.inference_mode()
    def measure_costs(self) -> tuple[float, float]:
        """Those of `Costs`. The replica calls this once, by name."""
        attend, num_tokens = self.prepare_attending(self._layers, self.model_runner.kv_cache_config.num_blocks)
        states = self._previous[:8]
        return self._least_s(attend) / num_tokens, self._least_s(lambda: self._head(states, states, states))

    def _set_gates(self, batch: Any) -> Any:
        if self._local_rows is not None:
            self._gate.is_local_R.zero_()
            self._local_rows = None
        given = enumerate(map(self._plan.get, batch.req_ids if self._plan else ()))
        if thresholds := {row: threshold for row, threshold in given if threshold is not None}:
            self._local_rows = torch.tensor(list(thresholds)).to(self.device, non_blocking=True)
            self._thresholds = torch.tensor(list(thresholds.values()), dtype=torch.float64).float()
            self._thresholds = self._thresholds.to(self.device, non_blocking=True)
            self._gate.is_local_R.index_fill_(0, self._local_rows, 1)
        return self._prepare_attn(batch)

    def _judge_and_sample(self, hidden: Tensor, batch: Any, grammar: Any) -> Any:
        output, num_sampled, num_rejected = self._sample(hidden, batch, grammar)
        if self._plan:
            states, final = batch.idx_mapping.long(), hidden[batch.logits_indices].float()
            if (rows := self._local_rows) is not None:
                embeddings = self.model_runner.model.embed_input_ids(batch.input_ids)  # LoRA knows only whole batches.
                scores = self._head(self._previous[states[rows]], embeddings[batch.logits_indices[rows]], final[rows])
                stands = scores.isfinite() & (scores <= self._thresholds)
                # To the runner this is a draft that was rejected: it keeps the request where it was.
                num_sampled[rows], num_rejected[rows] = stands.to(num_sampled.dtype), (~stands).to(num_rejected.dtype)
            self._previous[states] = final  # After a step that is turned down, the full one writes here again.
        return output, num_sampled, num_rejected

    def _least_s(self, run: Callable[[], object]) -> float:
        least_s = math.inf
        for _ in range(_TIMED_RUNS):
            began_s = time.perf_counter()
            run()
            if self.device.type == "cuda":
                torch.cuda.synchronize()
            least_s = min(least_s, time.perf_counter() - began_s)
        return least_s
