"""`bench codec`: what 8-bit KV saves, and what it costs a real model's predictions.

The KV of 4,096 tokens goes through the pool's own copier, and the model then predicts the next 512. Each round takes
another cut of the text. `compression` includes the scales. It, the perplexity ratios and `*_same_top_token` are against
bfloat16 KV. `*_load_over_exact` compares the tokens loaded in a second with exact KV, which on a CPU is float32.
"""

import math
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any, get_args

import torch

from memplane.benchmarks.copy_speed import QWEN3_8B_AT_32K, SMOLLM2_135M_AT_2K, measure_copies
from memplane.benchmarks.data import MLPERF_FILE, MLPERF_SOURCE, BenchmarkError, published_file, read_text, spread_cuts
from memplane.benchmarks.result import Result, dots
from memplane.benchmarks.reuse import CPU_MODEL
from memplane.engine.config import GPU_MODEL, count_gpus
from memplane.engine.download import model_folder
from memplane.kernels.block_codec import CodedBlockCopier
from memplane.kernels.quantise import Codec
from memplane.kvpool.config import PoolConfig
from memplane.kvpool.standalone import StandaloneShard
from memplane.kvpool.tiers.disk_files import aligned_buffer

CONTEXT_TOKENS = 4096
SCORED_TOKENS = 512
CODECS: tuple[Codec, ...] = get_args(Codec)


def measure(model_name: str | None, path: Path | None, rounds: int, progress: Callable[[str], None]) -> Result:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    path = path or published_file(MLPERF_FILE, MLPERF_SOURCE)
    text = read_text(path)
    on_gpu = count_gpus() > 0
    device, block_tokens = ("cuda", 64) if on_gpu else ("cpu", 32)
    model_name = model_name or (GPU_MODEL if on_gpu else CPU_MODEL)
    folder = model_folder(model_name)
    model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).to(device)
    length = min(CONTEXT_TOKENS + SCORED_TOKENS, getattr(model.config, "max_position_embeddings", 1 << 30))
    if (num_context := (length - SCORED_TOKENS) // block_tokens * block_tokens) <= 0:
        raise BenchmarkError(f"{model_name} takes only {length} tokens. Choose a model with a longer context.")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    windows = spread_cuts(
        path, text, lambda part: tokenizer.encode(part, verbose=False), rounds, num_context + SCORED_TOKENS + 1
    )

    losses: dict[str, list[float]] = {name: [] for name in ("bf16", *CODECS)}
    agreements: dict[str, list[float]] = {name: [] for name in losses}
    for index, window in enumerate(windows, 1):
        progress(f"Text {index} of {rounds}")
        ids = torch.tensor(window, device=device)
        blocks = _prefill(model, ids[:num_context], block_tokens)
        choices = {}
        for name in losses:
            restored, coded_bytes = (blocks, 0) if name == "bf16" else _through_slots(blocks, name)  # type: ignore[arg-type]
            logits = _continue(model, restored, ids[num_context:-1])
            choices[name] = logits.argmax(-1)
            losses[name].append(torch.nn.functional.cross_entropy(logits, ids[num_context + 1 :]).item())
            agreements[name].append((choices[name] == choices["bf16"]).float().mean().item())

    perplexity = {name: math.exp(statistics.mean(values)) for name, values in losses.items()}
    progress("Timing loads")
    speedups = _load_speedups(device)
    figures = {
        "compression": blocks[0].nbytes / coded_bytes,
        "perplexity_ratio": perplexity["int8"] / perplexity["bf16"],
        "fp8_perplexity_ratio": perplexity["fp8"] / perplexity["bf16"],
        "bf16_perplexity": perplexity["bf16"],
        **{f"{codec}_same_top_token": statistics.mean(agreements[codec]) for codec in CODECS},
        **{f"{codec}_load_over_exact": speedups[codec] for codec in CODECS},
    }
    method = (
        f"{model_name} under Transformers, computing in float32, on {rounds} cuts of {path.name}. The KV of "
        f"{num_context} tokens, in bfloat16 blocks of {block_tokens}, goes through the pool's own copier, and the "
        f"next {SCORED_TOKENS} tokens are scored. compression counts scales, and is the same for both codecs; "
        "perplexity_ratio is int8's. Load speeds are in tokens, for "
        f"{'Qwen3-8B at 32K tokens' if on_gpu else 'SmolLM2-135M in float32 at 2K'}."
    )
    ratios = {
        str(codec): [math.exp(loss - exact) for loss, exact in zip(losses[codec], losses["bf16"], strict=True)]
        for codec in CODECS
    }
    return Result(
        "codec", method, figures, dots(ratios, "perplexity over that with bf16; a dot for each cut", "linear")
    )


@torch.inference_mode()
def _prefill(model: Any, ids: torch.Tensor, block_tokens: int) -> torch.Tensor:
    """The KV as an engine lays it out: [blocks, layers, heads, tokens, keys and values]."""
    layers = model(ids[None], use_cache=True, logits_to_keep=1).past_key_values.layers
    if any(getattr(layer, "keys", None) is None or layer.keys.shape[2] != len(ids) for layer in layers):
        raise BenchmarkError("Not all of this model's layers use full attention. Choose one that the pool can carry.")
    kv = torch.cat([torch.cat([layer.keys, layer.values], -1) for layer in layers])
    return kv.unflatten(2, (-1, block_tokens)).movedim(2, 0).to(torch.bfloat16).contiguous()


@torch.inference_mode()
def _continue(model: Any, blocks: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    from transformers import DynamicCache

    cache = DynamicCache()
    for index, layer in enumerate(blocks.movedim(0, 2).flatten(2, 3).float()):
        cache.update(*layer[None].chunk(2, -1), index)
    return model(ids[None], cache=cache).logits[0]


def _through_slots(blocks: torch.Tensor, codec: Codec) -> tuple[torch.Tensor, int]:
    restored = blocks.clone()
    copier = CodedBlockCopier(restored.unbind(1), codec)
    slab = aligned_buffer(len(blocks) * copier.block_bytes)
    block_ids = range(len(blocks))
    offsets = range(0, len(slab), copier.block_bytes)
    copier.store(slab, offsets, block_ids, copier.fence())
    restored.zero_()
    copier.load(slab, offsets, block_ids, copier.fence())
    return restored, copier.block_bytes


def _load_speedups(device: str) -> dict[Codec, float]:
    shape, dram = (QWEN3_8B_AT_32K, "6GiB") if device == "cuda" else (SMOLLM2_135M_AT_2K, "1GiB")
    config = PoolConfig.model_validate({"dram": dram})
    with StandaloneShard(config, Path("/dev/shm")) as shard:
        exact = measure_copies(shard.local, shape, device).load
        return {codec: measure_copies(shard.local, shape, device, codec).load / exact for codec in CODECS}
