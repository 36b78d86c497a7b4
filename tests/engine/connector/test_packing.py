"""Backends that a pretend NVIDIA GPU cannot have, by their names and specs."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch


@pytest.mark.parametrize(
    ("name", "num_head_slots", "expected"),
    [("ROCM_AITER_FA", None, "ROWS"), ("ROCM_AITER_FA", 2, "OPAQUE"), ("CPU_ATTN", None, "OPAQUE")],
)
def test_only_a_backend_that_is_known_to_keep_rows_is_taken_to(cpu_environment, name, num_head_slots, expected):
    from vllm.v1.kv_cache_interface import AttentionSpec

    from memplane.engine.connector.packing import Packing, find_packings

    backend = SimpleNamespace(get_name=lambda: name, is_mla=lambda: False)
    config = mock.Mock()
    config.compilation_config.static_forward_context = {"layer": SimpleNamespace(get_attn_backend=lambda: backend)}
    spec = AttentionSpec(16, num_kv_heads=2, head_size=8, dtype=torch.bfloat16, num_head_slots=num_head_slots)
    cache = SimpleNamespace(kv_cache_groups=[SimpleNamespace(kv_cache_specs={"layer": spec})])
    assert find_packings(config, cache) == {name: Packing[expected]}
