"""Drafts with a second model, whose layers keep their KV in the engine's cache.

An MTP or EAGLE head makes its KV at position i from the target's hidden state at i and the token at i + 1. A model
that stands alone makes it from the token at i. The prefix cache and the pool count on that KV for every kept token,
so the drafter runs over all of them, even in a step that wants no drafts.
"""

from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.config import VllmConfig, replace
from vllm.distributed.parallel_state import single_pp_stage
from vllm.forward_context import set_forward_context
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.model_loader.utils import get_draft_load_config
from vllm.v1.worker.cpu.attn_utils import build_attn_metadata, build_slot_mappings_by_layer
from vllm.v1.worker.cpu.gumbel import gumbel_sample
from vllm.v1.worker.gpu.spec_decode.eagle.utils import load_eagle_model

from memplane.engine.cpu.speculation.step import Advance


class DraftModel:
    def __init__(self, runner: Any) -> None:
        self._runner = runner
        config = runner.vllm_config
        self._is_head: bool = config.speculative_config.uses_target_hidden_states
        layers = config.compilation_config.static_forward_context
        target_layers = set(layers)
        with single_pp_stage():
            self.model: Any = load_eagle_model(runner.model, config) if self._is_head else _load_standalone(config)
        self._layer_names = set(layers) - target_layers
        for name in self._layer_names:
            layers[name].is_draft_layer = True

    def propose(self, advances: list[Advance], target_hidden: Tensor) -> list[list[int]]:
        """Write the drafter's KV for the kept tokens, and return each request's drafts."""
        inputs = [self._input_tokens(advance) for advance in advances]
        kept_hidden = torch.cat([target_hidden[a.offset : a.offset + a.end - a.start] for a in advances])
        rows = np.array([advance.row for advance in advances])
        newest = np.array([advance.end for advance in advances])  # The position of the last sampled token.
        wanted = np.array([advance.num_drafts_wanted for advance in advances])
        counts = np.array([len(tokens) for tokens in inputs])
        ends = counts + [advance.start for advance in advances]
        for_logits, for_next = self._forward(torch.tensor(list(chain(*inputs))), kept_hidden, rows, ends, counts)

        drafts: list[list[int]] = [[] for _ in advances]
        active = np.flatnonzero(wanted)
        outputs = counts.cumsum()[active] - 1
        for depth in range(wanted.max()):
            drawn = self._draw(for_logits[outputs], rows[active], newest[active] + depth)
            for i, token in zip(active, drawn.tolist(), strict=True):
                drafts[i].append(token)
            going_on = wanted[active] > depth + 1
            active = active[going_on]
            if len(active):
                hidden = for_next[outputs[going_on]]
                ends += 1
                for_logits, for_next = self._forward(
                    drawn[torch.from_numpy(going_on)], hidden, rows[active], ends[active], np.ones_like(active)
                )
                outputs = np.arange(len(active))
        return drafts

    def _input_tokens(self, advance: Advance) -> list[int]:
        history = self._runner.req_states.all_token_ids.numpy()[advance.row]
        tokens = history[advance.start : advance.end + 1 - len(advance.sampled)].tolist() + advance.sampled
        if self._is_head:
            return tokens[1:]
        return tokens if advance.num_drafts_wanted else tokens[:-1]

    def _draw(self, hidden: Tensor, rows: np.ndarray, positions: np.ndarray) -> Tensor:
        """Sample with the noise that the model will meet at these positions, so that like logits give like tokens."""
        sampling = self._runner.sampler.sampling_states
        return gumbel_sample(
            self.model.compute_logits(hidden),
            torch.from_numpy(rows),
            sampling.temperature,
            sampling.seeds,
            torch.from_numpy(positions),
            apply_temperature=True,
            is_drafting=False,
        )

    def _forward(
        self, tokens: Tensor, hidden: Tensor, rows: np.ndarray, ends: np.ndarray, counts: np.ndarray
    ) -> tuple[Tensor, Tensor]:
        """Run the `counts` positions before `ends`. Return the states that give logits, and those for the next pass."""
        runner = self._runner
        edges = np.concatenate(([0], counts.cumsum()))
        positions = torch.from_numpy(np.arange(len(tokens)) + (ends - edges[1:]).repeat(counts))
        row_ids = torch.from_numpy(rows)
        starts = torch.from_numpy(edges).int()
        slots = runner.block_tables.compute_slot_mappings(row_ids, starts, positions, len(tokens))
        metadata = build_attn_metadata(
            attn_groups=[
                [group for group in groups if self._layer_names.intersection(group.layer_names)]
                for groups in runner.attn_groups
            ],
            num_reqs=len(rows),
            num_tokens=len(tokens),
            query_start_loc=starts,
            max_query_len=int(counts.max()),
            seq_lens=torch.from_numpy(ends).int(),
            max_seq_len=int(ends.max()),
            block_tables=runner.block_tables.gather_block_tables(row_ids, len(rows)),
            slot_mappings=slots,
            kv_cache_config=runner.kv_cache_config,
        )
        slots_by_layer = build_slot_mappings_by_layer(slots, runner.kv_cache_config)
        with (
            single_pp_stage(),
            set_forward_context(metadata, runner.vllm_config, num_tokens=len(tokens), slot_mapping=slots_by_layer),
        ):
            extra = {"hidden_states": hidden} if self._is_head else {"intermediate_tensors": None}
            output = self.model(input_ids=tokens, positions=positions, inputs_embeds=None, **extra)
        return output if isinstance(output, tuple) else (output, output)


def _load_standalone(config: VllmConfig) -> torch.nn.Module:
    own = replace(
        config, model_config=config.speculative_config.draft_model_config, load_config=get_draft_load_config(config)
    )
    return get_model(vllm_config=own, prefix="draft_model")  # The prefix keeps its layers' names from the target's.
