import os
import subprocess
import sys
from functools import partial

import pytest
import torch

from memplane.kernels import rotate, token_copy
from memplane.kernels.block_codec import CodedBlockCopier
from memplane.kernels.block_copy import block_copier
from memplane.kernels.rotate import Rotary
from memplane.kernels.token_copy import Placing, TokenCopier
from memplane.kvpool.disk_files import aligned_buffer

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
YARN = {"factor": 4.0, "original_max_position_embeddings": 256}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **YARN}


def make_cache(shape=(9, 3, 2, 5, 12), dtype=torch.float32, layout="BLHNC", device="cpu"):
    cache = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    physical = cache.permute(["BLHNC".index(axis) for axis in layout]).contiguous().to(device, dtype)
    return physical.permute([layout.index(axis) for axis in "BLHNC"])


def rotary(first, num_pairs, is_interleaved):
    return Rotary(first, 0.7 ** torch.arange(num_pairs).double(), is_interleaved)


@pytest.mark.parametrize(
    ("is_neox", "parameters", "is_latent"),
    [
        (True, {}, False),
        (False, {}, False),
        (True, {"partial_rotary_factor": 0.25}, False),
        (False, {"partial_rotary_factor": 0.5}, False),
        (True, {"rope_type": "linear", "factor": 4.0}, False),
        (True, LLAMA3, False),
        (True, {"rope_type": "yarn", **YARN}, False),
        (False, {"rope_type": "deepseek_yarn", **YARN}, True),
    ],
)
@pytest.mark.parametrize("shift", [-300, 0, 41])
def test_moved_keys_equal_those_that_vllm_makes_at_the_new_position(
    cpu_environment, is_neox, parameters, is_latent, shift
):
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.model_executor.layers import rotary_embedding

    from memplane.engine.connector.rotary import rotary_of

    with set_current_vllm_config(VllmConfig()):
        rope = rotary_embedding.get_rope(32, 1024, is_neox, {"rope_theta": 10000.0, **parameters}, torch.float32)
    rotary_embedding._ROPE_DICT.clear()
    keys, others, slots = torch.randn(20, 1, 32), torch.randn(20, 1, 32), torch.arange(20)

    def cache_at(position):
        turned = rope.forward_native(slots + position, keys.clone(), keys.clone())[1]
        return (
            torch.cat([others, turned] if is_latent else [turned, others], -1)
            .view(4, 5, 1, 1, 64)
            .permute(0, 2, 3, 1, 4)
        )

    moved, turn = torch.zeros(4, 1, 1, 5, 64), rotary_of(rope, 64, is_latent=is_latent).turn(shift, "cpu")
    rotate.move_tokens(cache_at(400), slots, moved, slots, turn)
    torch.testing.assert_close(moved, cache_at(400 + shift), atol=2e-4, rtol=0)


def test_moved_keys_equal_those_of_transformers_in_every_layer_of_every_listed_architecture(cpu_environment):
    from transformers import AutoConfig, AutoModel

    from memplane.engine.connector.rotary import HALF_SPLIT_TYPES, transformers_rotary

    sizes = {"vocab_size": 50, "hidden_size": 64, "intermediate_size": 16, "num_hidden_layers": 5, "pad_token_id": 0}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32, "initializer_range": 0.1}
    sizes |= {"moe_intermediate_size": 8, "shared_expert_intermediate_size": 8, "max_position_embeddings": 1024}
    scaled = [
        ("llama", {"rope_parameters": {"rope_theta": 1e4, **more}}) for more in (LLAMA3, {"rope_type": "yarn", **YARN})
    ]
    for kind, settings in [*((kind, {}) for kind in HALF_SPLIT_TYPES), *scaled]:
        torch.manual_seed(0)
        model, slots = AutoModel.from_config(AutoConfig.for_model(kind, **sizes, **settings)).eval(), torch.arange(6)
        with torch.inference_mode():
            outputs = [model(slots[None] + 5, position_ids=slots[None] + first, use_cache=True) for first in (300, 9)]
        old, new = (
            torch.stack([torch.cat([layer.keys, layer.values], -1) for layer in each.past_key_values.layers], 1)
            for each in outputs
        )
        rotate.move_tokens(
            old, slots, moved := torch.zeros(old.shape), slots, transformers_rotary(model.config).turn(-291, "cpu")
        )
        assert torch.allclose(moved, new, atol=1e-3) and not torch.allclose(old, new, atol=0.1), kind


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize(("layout", "codec"), [("BLHNC", None), ("LBNHC", None), ("BLHNC", "int8")])
def test_a_run_is_repacked_by_token_and_takes_nothing_else_along(device, layout, codec, monkeypatch):
    monkeypatch.setitem(token_copy._AREA_BYTES, device, 3000)  # Several batches.
    cache, make = (
        make_cache(layout=layout, device=device),
        partial(CodedBlockCopier, codec=codec) if codec else block_copier,
    )
    before, tokens, plain = (
        cache.clone(),
        TokenCopier(cache.unbind(1), rotary(0, 3, False), make),
        make(cache.unbind(1)),
    )
    slab, offsets = aligned_buffer(4 * plain.block_bytes), [place * plain.block_bytes for place in (2, 0, 3, 1)]

    def by_token(blocks):
        return blocks.permute(0, 3, 1, 2, 4).flatten(0, 1)

    tokens.store(Placing(0, 13, 3, [8, 0, 3, 5]), slab, offsets, range(4), None)
    tokens.load(Placing(2, 11, 1, [1, 7, 4]), slab, offsets[:3], range(3), None)

    expected = by_token(before[[1, 7, 4]])
    expected[1:12] = by_token(before[[8, 0, 3, 5]])[5:16]
    torch.testing.assert_close(by_token(cache[[1, 7, 4]]), expected, atol=0.05 if codec else 0, rtol=0)
    assert torch.equal(cache[[0, 2, 3, 5, 6, 8]], before[[0, 2, 3, 5, 6, 8]])
    plain.load(slab, offsets, [0, 2, 3, 5], None)
    assert by_token(cache[[0, 2, 3, 5]])[12].any() and not by_token(cache[[0, 2, 3, 5]])[13:].any()


def compare_triton_with_torch(device):
    from memplane.kernels import rotate_triton

    for shape, dtype, layout, how in [
        ((9, 3, 2, 5, 12), torch.float32, "BLHNC", rotary(0, 3, False)),
        ((4, 2, 3, 16, 20), torch.float16, "LBNHC", rotary(0, 2, True)),
        ((6, 2, 1, 7, 600), torch.float32, "BLHNC", rotary(536, 32, True)),
    ]:
        source, count = make_cache(shape, dtype, layout, device), shape[0] * shape[3]
        slots = [torch.randperm(count)[: count - 3].to(device) for _ in range(2)]
        targets = [torch.zeros(shape, dtype=dtype, device=device) for _ in range(2)]
        for kernel, target in zip((rotate, rotate_triton), targets, strict=True):
            kernel.move_tokens(source, slots[0], target, slots[1], how.turn(-77, device))
        torch.testing.assert_close(*targets)


def compile_for_gpus():
    import triton
    from triton.backends.compiler import GPUTarget

    from memplane.kernels.rotate_triton import _move_kernel as kernel

    for capability, interleaved in ((80, True), (90, False)):
        constants = {
            "H": 8,
            "T": 16,
            "C": 256,
            "FIRST": 0,
            "PAIRS": 64,
            "INTERLEAVED": interleaved,
            "TILE_N": 16,
            "TILE_C": 256,
        }
        types = {"source_ptr": "*bf16", "target_ptr": "*bf16", "cos_ptr": "*fp32", "sin_ptr": "*fp32"}
        types |= {"source_slots_ptr": "*i64", "target_slots_ptr": "*i64"} | dict.fromkeys(constants, "constexpr")
        source = triton.compiler.ASTSource(
            kernel, {name: types.get(name, "i32") for name in kernel.arg_names}, constants
        )
        assert triton.compile(source, GPUTarget("cuda", capability, 32)).asm["cubin"]


@pytest.mark.parametrize(
    ("call", "interpret"),
    [("['compare_triton_with_torch']('cpu')", "1"), ("['compile_for_gpus']()", "0")],
    ids=["matches torch in the interpreter", "compiles for an A100 and an H100"],
)
def test_the_triton_kernel(call, interpret, tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": interpret, "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-c", f"import runpy; runpy.run_path({__file__!r}){call}"]
    run = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-3000:]


@needs_gpu
def test_the_triton_kernel_matches_torch_on_a_gpu():
    compare_triton_with_torch("cuda")
