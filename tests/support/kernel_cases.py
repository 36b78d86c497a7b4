"""What the kernels' tests share. Like them, it needs neither vLLM nor Ray."""

import mmap
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")


def new_slab(num_bytes):
    return np.frombuffer(mmap.mmap(-1, num_bytes), np.uint8)


def run_apart(file, call, folder, *, interpret):
    """Triton chooses between compiler and interpreter when it is imported."""
    environment = os.environ | {"TRITON_INTERPRET": str(int(interpret)), "TRITON_CACHE_DIR": str(folder)}
    code = (
        f"import runpy, sys; sys.path.append({os.path.dirname(__file__)!r}); eval({call!r}, runpy.run_path({file!r}))"  # noqa: PTH120
    )
    run = subprocess.run([sys.executable, "-c", code], env=environment, cwd=folder, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-3000:]
