"""Compiles each Triton kernel as its own launcher asks for it.

A stand-in for Triton's driver names the GPU, and nothing runs.
"""

import ast
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from kernel_cases import run_apart

from memplane.kernels import block_layout

# With the shared memory that one program may have on each.
TARGETS = [
    ("cuda", 80, 32, 163 << 10),
    ("cuda", 90, 32, 227 << 10),
    ("cuda", 100, 32, 227 << 10),
    ("hip", "gfx942", 64, 64 << 10),
]


def launch_all():
    """In the shapes of an 8B model, and through every branch that is chosen at compile time."""
    from memplane.kernels import copy_runs_triton, decode_attention_triton, quantise, quantise_triton, rotate_triton
    from memplane.kernels.decode_attention import AttentionGate, Batch, Scales
    from memplane.kernels.rotate import Rotary

    cache, ids = torch.empty(2, 36, 8, 16, 256, dtype=torch.bfloat16), torch.arange(2)
    for size in (8, 3):
        copy_runs_triton.copy_runs(block_layout.Runs(*np.full((3, 2), size)), cache.device)
    coded = torch.empty(2, quantise.coded_bytes(cache.shape[1:]), dtype=torch.uint8)
    for codec in ("int8", "fp8"):
        quantise_triton.encode(cache, ids, coded, codec)
        quantise_triton.decode(cache, ids, coded, codec)
    for is_interleaved in (False, True):
        rotation = Rotary(0, torch.ones(64), is_interleaved).rotation(1, cache.device)
        rotate_triton.move_tokens(cache, ids, cache, ids, rotation)
    query, numbers = torch.empty(2, 32, 128, dtype=torch.bfloat16), torch.zeros(2, 16, dtype=torch.int32)
    batch, gate = (
        Batch(numbers[0, :3], numbers[1, :2], numbers),
        AttentionGate(torch.zeros(2, dtype=torch.int8), 2048, 4),
    )
    decode_attention_triton.decode_attention(query, cache[:, 0], batch, gate, Scales(0.1), query, False)
    narrow, scales = cache[:, 0].to(torch.float8_e4m3fn), Scales(0.1, torch.ones(()), torch.ones(()))
    decode_attention_triton.decode_attention(
        query, narrow, batch, gate._replace(recalled_RM=numbers), scales, query, True
    )


def entry_points():
    """The Triton functions anywhere in the package that no other one calls."""
    root, found = Path(block_layout.__file__).parents[1], set()
    for path in (path for folder in ("kernels", "engine") for path in (root / folder).rglob("*.py")):
        if "triton" in (text := path.read_text()):
            functions = [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.FunctionDef)]
            jitted = [
                node for node in functions if re.search(r"\bjit\b", " ".join(map(ast.unparse, node.decorator_list)))
            ]
            called = {name.id for node in jitted for name in ast.walk(node) if isinstance(name, ast.Name)}
            found |= {(path.stem, node.name) for node in jitted if node.name not in called}
    return found


def compile_for_every_target():
    import triton
    from triton.backends.compiler import GPUTarget

    run, compiled = triton.JITFunction.run, {}

    def compile_only(kernel, *arguments, warmup, **options):
        binary = run(kernel, *arguments, warmup=True, **options)
        compiled.setdefault((kernel.__module__.rpartition(".")[2], kernel.__name__), []).append(binary)

    triton.JITFunction.run = compile_only
    for *target, shared_bytes in TARGETS:
        triton.runtime.driver.set_active(
            SimpleNamespace(
                get_current_target=lambda target=target: GPUTarget(*target),
                get_current_device=lambda target=target: target[1],
                get_current_stream=lambda device: 0,
            )
        )
        compiled.clear()
        launch_all()
        assert set(compiled) == entry_points(), f"launch_all() must launch {entry_points() - set(compiled)}"
        for name, binaries in compiled.items():
            for binary in binaries:
                assert binary.metadata.target.arch == target[1]
                assert binary.asm["cubin" if target[0] == "cuda" else "hsaco"]
                assert binary.metadata.shared <= shared_bytes, f"{name} needs too much shared memory for {target}"


@pytest.mark.slow
def test_every_kernel_compiles_for_ampere_hopper_blackwell_and_mi300(tmp_path):
    run_apart(__file__, "compile_for_every_target()", tmp_path, interpret=False)
