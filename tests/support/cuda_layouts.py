"""Checks the pool's copies against the caches that vLLM lays out on a pretend GPU. Run it with a folder and the cases.

It writes what it found of each case to `found.json` there.
"""

# ruff: noqa: E402

import gc
import json
import sys
import traceback
from pathlib import Path
from unittest import mock

gc.disable()  # Collections would take a fifth of the time.

import pretend_cuda  # isort: skip
import numpy as np
import torch
from transformers import AutoConfig
from vllm.config import set_current_vllm_config
from vllm.distributed.kv_transfer.kv_connector.utils import get_current_attn_backends
from vllm.model_executor.layers import rotary_embedding

from memplane.benchmarks.models.families import FAMILIES
from memplane.engine.connector.groups import GroupKind
from memplane.engine.connector.identity import why_not_pooled
from memplane.engine.connector.paged_cache import PagedCache
from memplane.engine.connector.pool_connector import transfer_config
from memplane.kernels import block_copy
from memplane.kernels.block_copy_torch import TorchBlockCopier
from memplane.kernels.token_copy import TokenRun
from memplane.kvpool.link import LocalShard

NUM_BLOCKS = 14
SIZES = {"vocab_size": 64, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 3, "pad_token_id": 0}
SIZES |= {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 128, "bos_token_id": 1, "eos_token_id": 2}
LATENT = {"num_attention_heads": 16, "num_key_value_heads": 16, "head_dim": 64, "first_k_dense_replace": 3}
LATENT |= {"kv_lora_rank": 512, "q_lora_rank": 128, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
CHUNKED = {
    "num_hidden_layers": 4,
    "attention_chunk_size": 32,
    "interleave_moe_layer_step": 9,
    "intermediate_size_mlp": 64,
}
MODELS = {
    "dense": ("llama", "LlamaForCausalLM", {}),
    "window": ("mistral", "MistralForCausalLM", {"sliding_window": 32}),
    "windows and full": ("gemma3_text", "Gemma3ForCausalLM", {"sliding_window": 32, "sliding_window_pattern": 3}),
    "chunks and full": ("llama4_text", "Llama4ForCausalLM", CHUNKED),
    "latent": ("deepseek_v3", "DeepseekV3ForCausalLM", LATENT),
    "sparse latent": ("deepseek_v32", "DeepseekV32ForCausalLM", LATENT),
    "delta net": ("qwen3_5_text", "Qwen3_5ForCausalLM", FAMILIES["qwen3.5"].settings),
    "mamba": ("nemotron_h", "NemotronHForCausalLM", FAMILIES["nemotron-h"].settings | {"num_hidden_layers": 6}),
}


def save_config(model, folder):
    kind, architecture, settings = MODELS[model]
    AutoConfig.for_model(kind, architectures=[architecture], **SIZES | settings).save_pretrained(folder / model)
    return str(folder / model)


def rows(layer, num_blocks):
    """A copy of an attention layer, as [blocks, tokens, heads, channels]."""
    return layer.transpose(1, 2).reshape(num_blocks, -1, layer.shape[1], layer.shape[3]).clone()


def snapshot(cache, tensors):
    """Each layer by block. A state is one row."""
    return {name: rows(layer.view(torch.uint8), cache.num_blocks) for name, layer in tensors.items()}


def check_exact_copies(config, cache, tensors, memory):
    """Move a block of each group, and a block of attention but for its first slice. Returns the slots."""
    paged = PagedCache(config, cache, tensors, "exact")
    geometry, size, stored = paged.geometry, paged.copier.block_bytes, []
    memory.copy_(torch.from_numpy(np.frombuffer(np.random.default_rng(0).bytes(len(memory)), np.uint8).copy()))
    source, target = cache.num_blocks - 1, 2
    for index, (group, layers) in enumerate(zip(geometry.groups, cache.kv_cache_groups, strict=True)):
        first = int(group.kind != GroupKind.STATE and group.num_slices > 1)
        places, token = range(first, group.num_slices), first * group.slice_tokens
        expected = snapshot(cache, {name: tensors[name] for name in layers.layer_names})
        for layer in expected.values():
            layer[target, token:] = layer[source, token:]
        before = memory.clone()
        slab, offsets = np.zeros(len(places) * size, np.uint8), range(0, len(places) * size, size)
        paged.store(slab, offsets, [geometry.number(index, source, place) for place in places], None)
        paged.copier.load(slab, offsets, [geometry.number(index, target, place) for place in places], None)
        found = snapshot(cache, {name: tensors[name] for name in layers.layer_names})
        assert all(torch.equal(found[name], expected[name]) for name in expected), f"group {index} is not as stored"
        assert np.count_nonzero(memory.numpy() != before.numpy()) <= layers.page_size_bytes, (
            f"group {index} wrote outside its block"
        )
        paged.clear(index, target)
        assert not any(rows(tensors[name], cache.num_blocks)[target].view(torch.uint8).any() for name in expected)
        if group.kind == GroupKind.STATE:
            paged.copy_state(index, source, target)
            assert all(torch.equal(tensors[name][target], tensors[name][source]) for name in expected)
        stored.append(slab)
        source, target = source - 1, target + 1
    return np.concatenate(stored)


def fill_with_numbers(layers):
    for layer in layers:
        layer.copy_(torch.randn(layer.shape, generator=torch.Generator().manual_seed(layer.data_ptr())))


def check_codec(paged, layers):
    fill_with_numbers(layers)
    slab = np.zeros(paged.copier.block_bytes, np.uint8)
    paged.store(slab, [0], [NUM_BLOCKS - 1], None)
    paged.copier.load(slab, [0], [2], None)
    for layer in layers:
        torch.testing.assert_close(layer[2], layer[NUM_BLOCKS - 1], atol=0.06, rtol=0)


def check_splice(config, paged, layers):
    """Keys that move 3 tokens back must be those that the model's own rotation makes there."""
    fill_with_numbers(layers)
    if config.model_config.using_transformers_backend():
        with set_current_vllm_config(config):
            rotary_embedding.get_rope(SIZES["head_dim"], 256, True, config.model_config.hf_config.rope_parameters)
    (rope,), size = rotary_embedding._ROPE_DICT.values(), paged.tokens.block_tokens
    keys = slice(-rope.head_size, None) if config.model_config.use_mla else slice(rope.head_size)

    def at(first, plain):
        rotated, positions = plain.clone(), torch.arange(first, first + len(plain))
        rotated[..., keys] = rope.forward_native(positions, plain[..., keys].clone(), plain[..., keys].clone())[1]
        return rotated

    plain = [rows(layer, NUM_BLOCKS)[NUM_BLOCKS - 1] for layer in layers]
    for layer, each in zip(layers, plain, strict=True):
        layer[NUM_BLOCKS - 1] = at(0, each).transpose(0, 1)
    slab = np.zeros(paged.copier.block_bytes, np.uint8)
    paged.store(slab, [0], [NUM_BLOCKS - 1], None)
    paged.tokens.load(TokenRun(5, size - 5, 2, [4], -3), slab, [0], [0], None)
    for layer, each in zip(layers, plain, strict=True):
        torch.testing.assert_close(rows(layer, NUM_BLOCKS)[4, 2:-3], at(2, each[5:]), atol=0.12, rtol=0)


def examine(folder, model, capability, engine_args):
    connector = transfer_config(LocalShard("unused", "unused", {}))
    config, cache, tensors, memory = pretend_cuda.resolve(
        capability,
        NUM_BLOCKS,
        model=save_config(model, folder),
        dtype="bfloat16",
        max_model_len=64,
        kv_transfer_config=connector,
        **engine_args,
    )
    backends = {backend.get_name() for backend in get_current_attn_backends(config) if not backend.is_ssm()}
    found = {"backends": sorted(backends), "layout": config.cache_config.kv_cache_layout, "uses": []}
    found["is_split"] = any(len(layer) != cache.num_blocks for layer in tensors.values())
    if why := why_not_pooled(config, cache):
        return found | {"why": why}

    slots = check_exact_copies(config, cache, tensors, memory)
    with mock.patch.object(block_copy, "HostBlockCopier", TorchBlockCopier):
        assert np.array_equal(check_exact_copies(config, cache, tensors, memory), slots)
    found["uses"].append("pool")
    coded = PagedCache(config, cache, tensors, "int8")
    if coded.description.is_lossy:
        check_codec(coded, list(tensors.values()))
        found["uses"].append("codec")
    if coded.tokens:
        check_splice(config, coded, list(tensors.values()))
        found["uses"].append("splice")
    return found | {"why": coded.description.why_not_spliced}


if __name__ == "__main__":
    pretend_cuda.start()
    folder, results = Path(sys.argv[1]), []
    for case in json.loads(sys.argv[2]):
        try:
            results.append(examine(folder, *case))
        except Exception:  # noqa: BLE001
            results.append({"error": traceback.format_exc()})
    (folder / "found.json").write_text(json.dumps(results))
