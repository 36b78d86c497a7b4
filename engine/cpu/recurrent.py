"""The recurrent layers of the CPU platform: vLLM's gated delta net and Mamba 2 around `kernels.recurrence`.

A sequence's state lies in column `(seq_len - 1) // block_size` of its block table. vLLM's runner moves it there
before the step, and a layer reads it and writes it back in place. A sequence that verifies drafts leaves the state
after its j-th new token j columns further on, so that the runner can go back to the last accepted one.

Shapes are those of the kernels.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from vllm.config import VllmConfig, get_layers_from_vllm_config
from vllm.forward_context import get_forward_context
from vllm.model_executor.custom_op import op_registry_oot
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.v1.attention.backend import AttentionBackend, AttentionMetadataBuilder, CommonAttentionMetadata

from memplane.kernels.causal_conv import causal_conv
from memplane.kernels.recurrence import Updates, recur


class Run(NamedTuple):
    """Consecutive tokens of one sequence, after which its state is saved."""

    tokens: slice  # Within the batch.
    from_block: int | None  # None at the start of a sequence, where the block holds what its last owner left.
    to_block: int


class RunBuilder(AttentionMetadataBuilder):
    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> list[Run]:
        batch = common_attn_metadata
        edges = batch.query_start_loc.tolist()
        runs = []
        for row, (start, end, seq_len) in enumerate(zip(edges, edges[1:], batch.seq_lens.tolist(), strict=False)):
            if end == start:
                continue
            column = (seq_len - 1) // self.kv_cache_spec.block_size
            blocks = batch.block_table_tensor[row, column : column + end - start].tolist()
            if seq_len == end - start:
                runs.append(Run(slice(start, end), None, blocks[0]))
            elif batch.is_prefilling[row]:
                runs.append(Run(slice(start, end), blocks[0], blocks[0]))
            else:
                for j in range(end - start):
                    runs.append(Run(slice(start + j, start + j + 1), blocks[max(j - 1, 0)], blocks[j]))
        return runs


class RecurrentBackend(AttentionBackend):
    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_builder_cls() -> type[RunBuilder]:
        return RunBuilder

    @classmethod
    def is_ssm(cls) -> bool:
        return True


class _TorchRecurrent:
    def get_attn_backend(self) -> type[RecurrentBackend]:
        return RecurrentBackend

    def get_cache_checkpoint_alignment(self) -> None:
        """No state is saved from within a run, so the scheduler ends a step wherever it wants one for its cache."""


class TorchGatedDeltaNet(_TorchRecurrent, QwenGatedDeltaNetAttention):
    def forward_cpu(self, hidden_states: Tensor) -> Tensor:
        qkvz, _ = self.in_proj_qkvz(hidden_states)
        ba, _ = self.in_proj_ba(hidden_states)
        if self.gqa_interleaved_layout:  # Qwen3-Next orders these by head.
            *qkv, gate, b_TH, a_TH = self.fix_query_key_value_ordering(qkvz, ba)
            inputs_TC = torch.cat([part.flatten(1) for part in qkv], dim=1)
        else:
            inputs_TC, gate = qkvz.tensor_split([self.conv_dim // self.tp_size], dim=1)
            b_TH, a_TH = ba.chunk(2, dim=1)
        log_decay_TH = -self.A_log.float().exp() * functional.softplus(a_TH.float() + self.dt_bias)
        beta_TH = b_TH.float().sigmoid()
        gate_THV = gate.reshape(len(gate), -1, self.head_v_dim)

        output_THV = hidden_states.new_zeros(gate_THV.shape)
        for run in _runs(self):
            query_and_key, value = _convolve(self, run, inputs_TC).tensor_split([2 * self.key_dim // self.tp_size], 1)
            heads = query_and_key.unflatten(1, (-1, self.head_k_dim))
            unit_heads = heads * (heads.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
            query_THK, key_THK = unit_heads.repeat_interleave(self.num_v_heads // self.num_k_heads, 1).chunk(2, 1)
            value_THV = value.unflatten(1, (-1, self.head_v_dim))
            updates = Updates(query_THK, key_THK, value_THV, log_decay_TH[run.tokens], beta_TH[run.tokens])
            output_THV[run.tokens] = _recur(self, run, updates) * self.head_k_dim**-0.5
        return self._output_projection(output_THV, gate_THV)


class TorchMamba2(_TorchRecurrent, MambaMixer2):
    def conv_ssm_forward(self, projected_states: Tensor, output: Tensor) -> None:
        sizes = [self.tped_intermediate_size, self.tped_conv_size, self.tped_dt_size]
        _, inputs_TC, raw_dt_TH = projected_states.split(sizes, dim=1)
        all_dt_TH = functional.softplus(raw_dt_TH.float() + self.dt_bias)

        output.zero_()
        for run in _runs(self):
            value, key_and_query = _convolve(self, run, inputs_TC).tensor_split([self.tped_intermediate_size], 1)
            groups = key_and_query.unflatten(1, (-1, self.ssm_state_size))
            key_THK, query_THK = groups.repeat_interleave(self.num_heads // self.n_groups, 1).chunk(2, 1)
            value_THV = value.unflatten(1, (-1, self.head_dim))
            dt_TH = all_dt_TH[run.tokens]
            updates = Updates(query_THK, key_THK, value_THV * dt_TH[..., None], dt_TH * self.A)
            output[run.tokens] = (_recur(self, run, updates) + self.D[:, None] * value_THV).flatten(1)


def register_layers() -> None:
    """Have vLLM build these layers in place of its own."""
    for layer_class in (TorchGatedDeltaNet, TorchMamba2):
        if (replaced := layer_class.__bases__[-1].__name__) not in op_registry_oot:
            layer_class.register_oot(layer_class, name=replaced)
    # Where the processor has bfloat16 instructions, vLLM has the filters reordered for its compiled convolution.
    torch.ops._C.causal_conv1d_weight_pack = lambda filters: filters  # type: ignore[attr-defined]


def refuse_other_layers(config: VllmConfig) -> None:
    """Raise ValueError if the loaded model has a recurrent layer of a kind that is not here."""
    layers = get_layers_from_vllm_config(config, MambaBase).values()
    others = {type(layer).__name__ for layer in layers if not isinstance(layer, _TorchRecurrent)}
    if others:
        raise ValueError(
            f"No GPU is visible, and the CPU platform does not support {' or '.join(sorted(others))} layers. "
            "Choose another model, or run on a GPU."
        )


def _runs(layer: Any) -> list[Run]:
    by_layer = get_forward_context().attn_metadata
    return by_layer[layer.prefix] if by_layer else []  # A trial run, before there is a cache, has none.


def _convolve(layer: Any, run: Run, inputs_TC: Tensor) -> Tensor:
    """Return the run's activated convolution, and save its last inputs."""
    filters_CW = layer.conv1d.weight.flatten(1)
    saved = layer.kv_cache[0].mT if is_conv_state_dim_first() else layer.kv_cache[0]
    saved = saved[:, : filters_CW.shape[1] - 1]  # vLLM adds places for drafts, which have whole blocks here.
    before = torch.zeros_like(saved[0]) if run.from_block is None else saved[run.from_block]
    inputs_SC = torch.cat((before, inputs_TC[run.tokens]))
    saved[run.to_block] = inputs_SC[-len(before) :]
    return functional.silu(causal_conv(inputs_SC, filters_CW, layer.conv1d.bias))


def _recur(layer: Any, run: Run, updates: Updates) -> Tensor:
    """Return the run's outputs as [T, H, V], and save its last state."""
    saved = layer.kv_cache[1]
    before_HVK = torch.zeros_like(saved[0]) if run.from_block is None else saved[run.from_block]
    output_THV, saved[run.to_block] = recur(updates, before_HVK.float())
    return output_THV
