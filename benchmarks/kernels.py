"""Each kernel against one plain copy. With only torch, NumPy and Triton or Numba installed, run it as

    python -m memplane.benchmarks.kernels

The copy is timed next to the kernel: over the link for a block's load and store, and otherwise within memory.
`full_over_fastest` is the full pass's time over that of the fastest other attention installed; torch's own reads a
cache that is not paged. `local_long_over_short` is a local pass at a long context over one at a short context.
"""

import json
import mmap
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import NamedTuple

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention

from memplane.kernels.block_copy import block_copier, on_this_thread
from memplane.kernels.decode_attention import AttentionGate, Batch, Scales
from memplane.kernels.quantise import Codec, coded_bytes
from memplane.kernels.rotate import Rotary

ROUNDS = 9
Work = Callable[[], object]


class Shape(NamedTuple):
    name: str
    block: tuple[int, int, int, int]
    """Layers, KV heads, tokens, and twice the size of a head."""
    query_heads: int
    dtype: torch.dtype
    num_blocks: int
    batch: int
    context: int
    window: int


ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", torch.cuda.current_device()) if ON_GPU else torch.device("cpu")
SHAPE = (
    Shape("Qwen3-1.7B", (28, 8, 64, 256), 16, torch.bfloat16, 128, 16, 32768, 2048)
    if ON_GPU
    else Shape("SmolLM2-135M", (30, 3, 32, 128), 9, torch.float32, 128, 32, 8192, 256)
)


class Row(NamedTuple):
    name: str
    seconds: float
    gb_per_s: float
    share: float


def measure(progress: Callable[[str], None]) -> list[Row]:
    rows = []
    with torch.inference_mode():
        for name, num_bytes, work, plain_copy, plain_bytes in (*_link_cases(), *_memory_cases()):
            progress(name)
            pairs = [(_seconds(work), _seconds(plain_copy)) for _ in range(ROUNDS + 1)][1:]
            seconds = statistics.median(own_s for own_s, _ in pairs)
            share = statistics.median(num_bytes / own_s / (plain_bytes / plain_s) for own_s, plain_s in pairs)
            rows.append(Row(name, seconds, num_bytes / seconds / 1e9, share))
    return rows


def figures(rows: list[Row]) -> dict[str, float]:
    times_s = {row.name: row.seconds for row in rows}
    fastest_s = min(seconds for name, seconds in times_s.items() if name.startswith("other_attention"))
    return {
        "full_over_fastest": times_s["attend_full"] / fastest_s,
        "local_long_over_short": times_s["attend_local"] / times_s["attend_local_short"],
        **{f"{row.name}.{key}": getattr(row, key) for row in rows for key in ("share", "gb_per_s")},
    }


def method() -> str:
    return (
        f"The KV of {SHAPE.name} in {SHAPE.dtype}, in scattered blocks, by {'Triton' if ON_GPU else 'Numba'}. "
        "A share is the bytes that a kernel must read and write in a second, over those of one plain copy timed next "
        "to it: over the link for block_load and block_store, and otherwise within memory. "
        f"Medians of {ROUNDS}. Attention is one layer of {SHAPE.batch} requests of {SHAPE.context} tokens "
        f"(short: an eighth), with a window of {SHAPE.window}."
    )


Case = tuple[str, int, Work, Work, int]


def _link_cases() -> Iterator[Case]:
    cache, ids = _cache()
    copier = block_copier(cache.unbind(1))
    num_bytes = len(ids) * copier.block_bytes
    offsets = [index * copier.block_bytes for index in range(len(ids))]
    slab = np.frombuffer(mmap.mmap(-1, num_bytes), np.uint8)
    copier.attach(slab)
    host = torch.ones(num_bytes, dtype=torch.uint8, pin_memory=ON_GPU)
    there = torch.ones(num_bytes, dtype=torch.uint8, device=DEVICE)

    def plain_copy(target: torch.Tensor, source: torch.Tensor) -> None:
        with on_this_thread():  # As a copier does, to leave the engine its cores.
            target.copy_(source, non_blocking=True)

    for name, move, ends in (("store", copier.store, (host, there)), ("load", copier.load, (there, host))):
        work = partial(move, slab, offsets, ids.tolist(), None)
        yield f"block_{name}", num_bytes, work, partial(plain_copy, *ends), num_bytes


def _memory_cases() -> Iterator[Case]:
    source = torch.ones(1 << (30 if ON_GPU else 28), dtype=torch.uint8, device=DEVICE)
    plain_copy = partial(torch.empty_like(source).copy_, source)
    for name, num_bytes, work in (*_cache_work(), *_attention_work()):
        yield name, num_bytes, _graphed(work) if ON_GPU else work, plain_copy, 2 * source.nbytes


def _cache_work() -> Iterator[tuple[str, int, Work]]:
    cache, ids = _cache()
    quantise = _kernel("quantise")
    codecs = list[Codec](["int8", "fp8"])
    coded = torch.zeros(len(ids), coded_bytes(SHAPE.block), dtype=torch.uint8, device=DEVICE)
    num_bytes = len(ids) * cache[0].nbytes
    size = SHAPE.block[2]
    num_pairs = SHAPE.block[3] // 4
    for codec in codecs:
        yield f"quantise_{codec}", num_bytes + coded.nbytes, partial(quantise.encode, cache, ids, coded, codec)
        yield f"dequantise_{codec}", num_bytes + coded.nbytes, partial(quantise.decode, cache, ids, coded, codec)
    rotation = Rotary(0, 0.8 ** torch.arange(num_pairs).double(), False).rotation(100, DEVICE)
    slots = (ids[:, None] * size + torch.arange(size, device=DEVICE)).flatten()
    move = partial(_kernel("rotate").move_tokens, cache, slots, torch.zeros_like(cache), slots.roll(5), rotation)
    yield "rotate", 2 * num_bytes, move


def _attention_work() -> Iterator[tuple[str, int, Work]]:
    _, num_heads, size, channels = SHAPE.block
    count = SHAPE.batch
    length = SHAPE.context
    cache = torch.randn(count * length // size, num_heads, size, channels, dtype=SHAPE.dtype, device=DEVICE)
    blocks = torch.randperm(len(cache), device=DEVICE).view(count, -1)
    query = torch.randn(count, SHAPE.query_heads, channels // 2, dtype=SHAPE.dtype, device=DEVICE)
    local_bytes = cache.nbytes // length * (SHAPE.window + 4)
    yield "attend_full", cache.nbytes, _attending(query, cache, blocks, length, is_local=False)
    yield "attend_local", local_bytes, _attending(query, cache, blocks, length, is_local=True)
    yield "attend_local_short", local_bytes, _attending(query, cache, blocks, length // 8, is_local=True)
    if ON_GPU:
        narrow = cache.to(torch.float8_e4m3fn)
        yield "attend_full_fp8", narrow.nbytes, _attending(query, narrow, blocks, length, is_local=False)
    for name, work in _other_attentions(query, cache, blocks):
        yield f"other_attention_{name}", cache.nbytes, work


def _attending(query: torch.Tensor, cache: torch.Tensor, blocks: torch.Tensor, length: int, is_local: bool) -> Work:
    gate = AttentionGate(torch.full((len(query),), is_local, dtype=torch.int8, device=DEVICE), SHAPE.window, 4)
    numbers = torch.arange(len(query) + 1, dtype=torch.int32, device=DEVICE)
    unit = torch.ones((), device=DEVICE)
    batch = Batch(numbers, torch.full_like(numbers[1:], length), blocks.int())
    scales = Scales(0.1, unit, unit) if cache.element_size() == 1 else Scales(0.1)
    attend = _kernel("decode_attention").decode_attention
    return partial(attend, query, cache, batch, gate, scales, torch.empty_like(query), False)


def _other_attentions(query: torch.Tensor, cache: torch.Tensor, blocks: torch.Tensor) -> Iterator[tuple[str, Work]]:
    """Torch's gets its KV in one piece. vLLM's FlashAttention, where it is installed, gets the same pages."""
    keys, values = (half.contiguous() for half in cache[blocks].transpose(1, 2).flatten(2, 3).chunk(2, -1))
    yield "torch", partial(scaled_dot_product_attention, query.unflatten(1, (cache.shape[1], -1)), keys, values)
    if ON_GPU:
        from memplane.engine.flash_attention import flash_decode

        if work := flash_decode(query, cache, blocks):
            yield "flash", work


def _kernel(name: str) -> ModuleType:
    return import_module(f"memplane.kernels.{name}{'_triton' if ON_GPU else '_numba'}")


def _cache() -> tuple[torch.Tensor, torch.Tensor]:
    cache = torch.randn(2 * SHAPE.num_blocks, *SHAPE.block, dtype=SHAPE.dtype, device=DEVICE)
    return cache, torch.randperm(len(cache), device=DEVICE)[: SHAPE.num_blocks]


def _graphed(work: Work) -> Work:
    """A local pass is shorter than its launch from Python."""
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    graph.work = work  # type: ignore[attr-defined]  # It keeps its tensors alive.
    return graph.replay


def _seconds(work: Work) -> float:
    began_s = time.perf_counter()
    work()
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter() - began_s


if __name__ == "__main__":
    found = figures(measure(partial(print, file=sys.stderr)))
    hardware = torch.cuda.get_device_name() if ON_GPU else "CPU"
    print(json.dumps({"name": "kernels", "hardware": hardware, "method": method(), "figures": found}, indent=2))
