"""How each attention backend fills its blocks. A tensor's shape does not say."""

from enum import Enum, auto

from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig


class Packing(Enum):
    ROWS = auto()
    """A head has a row for each token: its key and then its value, or its latent."""
    PLANES = auto()
    """A token has one row of all its keys, and one of all its values. A block can still be cut by tokens."""
    OPAQUE = auto()
    """A block can only be copied whole."""


# Read from each one's source. CUSTOM is our own, on a CPU.
_IN_ROWS = {
    *("FLASH_ATTN", "FLASH_ATTN_DIFFKV", "FLASHINFER", "FLASHINFER_TS", "FLEX_ATTENTION", "HPC_ATTN", "CUSTOM"),
    *("TRITON_ATTN", "TRITON_ATTN_DIFFKV", "TRITON_FLASH_ATTN", "TRITON_FLASHINFER"),
    *("ROCM_AITER_FA", "ROCM_AITER_UNIFIED_ATTN", "ROCM_RDNA_ATTN"),
}


def find_packings(config: VllmConfig, cache: KVCacheConfig) -> dict[str, Packing]:
    """By the name of each backend that this worker's attention layers use."""
    packings = {}
    for group in cache.kv_cache_groups:
        for layer_name, spec in group.kv_cache_specs.items():
            if not isinstance(spec, AttentionSpec):
                continue
            backend = config.compilation_config.static_forward_context[layer_name].get_attn_backend()
            name = backend.get_name()
            if name == "B12X":
                packings[name] = Packing.PLANES
            elif (name in _IN_ROWS or backend.is_mla()) and spec.num_head_slots is None:
                packings.setdefault(name, Packing.ROWS)
            else:
                packings[name] = Packing.OPAQUE
    return packings
