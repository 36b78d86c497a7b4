"""A Llama with random weights, so small that its step on a CPU is about as quick as a real model's on a GPU."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from memplane.benchmarks.model_files import tokenizer_of
from memplane.engine.config import ModelConfig
from memplane.engine.download import model_folder

TOKENIZER_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT_TOKENS = 16384
HIDDEN_SIZE = 16
ON_CPU = {"CUDA_VISIBLE_DEVICES": ""}
_INTERMEDIATE_SIZE = 32
_HEAD_SIZE = 64
_WEIGHT_DEVIATION = 0.2


def save_random_model(folder: Path) -> None:
    """Written with NumPy: the load's client runs in this process, and torch would weigh on it."""
    vocab_size = tokenizer_of(TOKENIZER_MODEL).get_vocab_size()
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": vocab_size,
        "hidden_size": HIDDEN_SIZE,
        "intermediate_size": _INTERMEDIATE_SIZE,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "head_dim": _HEAD_SIZE,
        "max_position_embeddings": CONTEXT_TOKENS,
        "dtype": "float32",
    }
    shapes = {
        "model.embed_tokens": (vocab_size, HIDDEN_SIZE),
        "model.layers.0.self_attn.q_proj": (_HEAD_SIZE, HIDDEN_SIZE),
        "model.layers.0.self_attn.k_proj": (_HEAD_SIZE, HIDDEN_SIZE),
        "model.layers.0.self_attn.v_proj": (_HEAD_SIZE, HIDDEN_SIZE),
        "model.layers.0.self_attn.o_proj": (HIDDEN_SIZE, _HEAD_SIZE),
        "model.layers.0.mlp.gate_proj": (_INTERMEDIATE_SIZE, HIDDEN_SIZE),
        "model.layers.0.mlp.up_proj": (_INTERMEDIATE_SIZE, HIDDEN_SIZE),
        "model.layers.0.mlp.down_proj": (HIDDEN_SIZE, _INTERMEDIATE_SIZE),
        "lm_head": (vocab_size, HIDDEN_SIZE),
    }
    rng = np.random.default_rng(0)
    weights = {name: rng.normal(0, _WEIGHT_DEVIATION, shape).astype(np.float32) for name, shape in shapes.items()}
    for name in ("model.layers.0.input_layernorm", "model.layers.0.post_attention_layernorm", "model.norm"):
        weights[name] = np.ones(HIDDEN_SIZE, np.float32)

    (folder / "config.json").write_text(json.dumps(config))
    save_file({f"{name}.weight": weight for name, weight in weights.items()}, folder / "model.safetensors")
    for path in model_folder(TOKENIZER_MODEL).glob("tokenizer*.json"):
        shutil.copyfile(path, folder / path.name)


def served(folder: Path, num_replicas: int) -> ModelConfig:
    args = {"dtype": "float32", "max_model_len": CONTEXT_TOKENS, "kv_cache_memory_bytes": 256 << 20, "max_num_seqs": 64}
    return ModelConfig.model_validate(
        {"name": str(folder), "alias": "random", "replicas": num_replicas, "engine_args": args}
    )


def have_vllm_inspect(folder: Path) -> None:
    """vLLM keeps on disk what it learns of an architecture. Otherwise only the first server to start would pay."""
    inspect = "import sys, vllm.config; vllm.config.ModelConfig(sys.argv[1])"
    subprocess.run([sys.executable, "-c", inspect, folder], check=True, capture_output=True)
