"""The pool's copies, on the caches that vLLM lays out for each kind of model and backend on a pretend GPU."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from typing import NamedTuple

import pytest

ALL = "pool codec splice"


class Case(NamedTuple):
    model: str
    capability: int
    engine_args: dict
    backend: str
    layout: str
    uses: str
    why_not_spliced: str = ""
    is_split: bool = False


def asking(model, capability, backend, *expected, **engine_args):
    return Case(model, capability, {"attention_backend": backend, **engine_args}, backend, *expected)


FP8 = {"kv_cache_dtype": "fp8"}
NVFP4 = {"kv_cache_dtype": "nvfp4"}
CASES = [
    Case("dense", 80, {}, "FLASH_ATTN", "BLHNC", ALL),
    Case("dense", 90, {"quantization": "fp8"}, "FLASH_ATTN", "BLHNC", ALL),
    Case("dense", 90, {"num_gpu_blocks_override": 14}, "FLASH_ATTN", "BLHNC", ALL),
    Case("dense", 90, {"block_size": 64}, "FLASH_ATTN", "LBHNC", ALL),
    Case("dense", 100, {}, "FLASHINFER", "BLHNC", ALL),
    asking("dense", 100, "FLASHINFER_TS", "BLHNC", ALL),
    asking("dense", 90, "TRITON_ATTN", "BLHNC", ALL),
    asking("dense", 90, "FLEX_ATTENTION", "LBNHC", ALL),
    asking("dense", 90, "HPC_ATTN", "LBNHC", ALL),
    asking("dense", 120, "B12X", "BLHNC", "pool", "B12X, does not keep"),
    asking("dense", 90, "FLASHINFER", "LBHNC", "pool", "divides the blocks", True, block_size=256),
    Case("dense", 90, FP8, "FLASH_ATTN", "BLHNC", "pool", "quantises"),
    Case("dense", 90, {"kv_cache_dtype": "int8_per_token_head"}, "TRITON_ATTN", "BLHNC", "pool", "quantises"),
    Case("dense", 90, {"kv_cache_dtype": "turboquant_k8v4"}, "TURBOQUANT", "LBNHC", "pool", "one shape"),
    Case("dense", 100, NVFP4, "FLASHINFER", "BLHNC", "pool", "does not keep"),
    Case("dense", 100, NVFP4 | {"kv_cache_dtype_skip_layers": ["0"]}, "FLASHINFER", "LBHNC", "pool", "one shape"),
    Case("latent", 80, {}, "TRITON_MLA", "BLHNC", ALL),
    Case("latent", 90, {}, "FLASH_ATTN_MLA", "BLHNC", ALL),
    Case("latent", 100, {}, "FLASHINFER_MLA", "BLHNC", ALL),
    asking("latent", 100, "CUTLASS_MLA", "BLHNC", ALL),
    asking("latent", 90, "FLASHMLA", "BLHNC", ALL),
    asking("latent", 90, "FLASHMLA", "LBHNC", "pool", "divides the blocks", True, block_size=128),
    Case("latent", 100, FP8, "FLASHINFER_MLA", "BLHNC", "pool", "quantises"),
    asking("latent", 100, "TOKENSPEED_MLA", "BLHNC", "pool", "quantises", **FP8),
    Case("sparse latent", 90, {}, "FLASH_ATTN_MLA_SPARSE", "BLHNC", "pool", "one shape"),
    Case("sparse latent", 90, {"kv_cache_dtype": "fp8_ds_mla"}, "FLASHMLA_SPARSE", "BLHNC", "pool", "one shape"),
    Case("sparse latent", 100, {}, "FLASH_ATTN_MLA_SPARSE_FA4", "BLHNC", "pool", "one shape"),
    Case("window", 90, {}, "FLASH_ATTN", "LBNHC", "pool codec", "only a window"),
    Case("windows and full", 90, {}, "FLASH_ATTN", "LBNHC", "pool", "several kinds"),
    Case("windows and full", 100, {}, "FLASHINFER", "LBHNC", "pool", "several kinds"),
    Case("chunks and full", 90, {}, "FLASH_ATTN", "BLHNC", "pool", "several kinds"),
    Case("delta net", 90, {}, "FLASH_ATTN", "LBNHC", "pool", "recurrent"),
    Case("delta net", 90, FP8, "FLASH_ATTN", "LBNHC", "pool", "recurrent"),
    asking("delta net", 90, "FLASHINFER", "LBNHC", "pool", "recurrent", True),
    Case("delta net", 100, {}, "FLASHINFER", "LBHNC", "pool", "recurrent"),
    Case("delta net", 100, NVFP4, "FLASHINFER", "LBHNC", "", "cannot be cut by tokens"),
    Case("mamba", 100, {}, "FLASHINFER", "LBHNC", "pool", "recurrent", True),
    asking("mamba", 90, "TRITON_ATTN", "LBNHC", "pool", "recurrent"),
    asking("mamba", 120, "B12X", "LBHNC", "pool", "recurrent", mamba_ssm_cache_dtype="bfloat16"),
]


@pytest.fixture(scope="module")
def found(cpu_environment, tmp_path_factory):
    folder = tmp_path_factory.mktemp("layouts")
    command = [sys.executable, find_spec("cuda_layouts").origin, folder, json.dumps([case[:3] for case in CASES])]
    run = subprocess.run(command, env=os.environ | {"HOME": str(folder)}, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-3000:]
    return json.loads((folder / "found.json").read_text())


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.model}-sm{case.capability}-{case.backend}")
def test_what_the_pool_offers_for_a_cache_is_right_and_the_rest_is_refused_by_name(found, case):
    result = found[CASES.index(case)]
    assert "error" not in result, result["error"]
    assert case.backend in result["backends"]
    assert (result["layout"], " ".join(result["uses"]), result["is_split"]) == (case.layout, case.uses, case.is_split)
    assert case.why_not_spliced in (result["why"] or "")
