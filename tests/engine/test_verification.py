"""Verdicts on blocks in every format that a pool stores."""

import pytest
import torch

from memplane.engine.reuse import BlockFormat
from memplane.engine.verification import blocks
from memplane.kernels import quantise

SHAPE = [6, 3, 32, 48]


def stored(cache, dtype, codec):
    if codec == "exact":
        rows = cache.to(torch.float8_e4m3fn if dtype == "uint8" else getattr(torch, dtype)).flatten(1).view(torch.uint8)
    else:
        rows = torch.zeros(len(cache), quantise.coded_bytes(SHAPE), dtype=torch.uint8)
        quantise.encode(cache, torch.arange(len(cache)), rows, codec)
    block = BlockFormat(dtype=dtype, codec=codec, shape=SHAPE, num_bytes=rows.shape[1])
    return blocks.numbers(rows.numpy().tobytes() + bytes(100), block, len(cache)), block


@pytest.mark.parametrize(
    ("dtype", "codec", "noise"),
    [
        ("float32", "exact", 1e-4),
        ("bfloat16", "exact", 0.03),
        ("uint8", "exact", 0.05),
        ("bfloat16", "int8", 0.05),
        ("float32", "fp8", 0.05),
    ],
)
def test_rounding_passes_and_each_fault_gets_its_name(dtype, codec, noise):
    torch.manual_seed(0)
    cache = torch.randn(7, *SHAPE)
    held = cache * (1 + noise * torch.randn_like(cache))
    held[1], held[2, 4], held[3], held[4, 5], held[5, 0, 0, 0, 0] = (
        held[6],
        0,
        torch.randn(SHAPE),
        held[0, 5],
        torch.nan,
    )
    (fresh, block), (rows, _) = stored(cache, dtype, codec), stored(held, dtype, codec)
    sketches = list(map(blocks.sketch, fresh))
    verdicts = [blocks.judge(rows[index], index != 6, fresh[index], sketches, block) for index in range(7)]
    assert [each.kind for each in verdicts] == [None, "misplaced", "lost", "foreign", "foreign", "foreign", "lost"]
    assert verdicts[1].belongs_at == 6
