"""Tiny random models, one for each way that today's models keep their past. They use SmolLM2's tokenizer.

In float32 an attention layer keeps 4 KiB a token, and a recurrent layer a little over 128 KiB a sequence.

To serve one, call `save_family("qwen3.5", Path("tiny"))`, and give that folder as a model's `name`, with float32.
"""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from memplane.benchmarks.models.vision import save_processor, with_vision
from memplane.engine.download import model_folder

CONTEXT_TOKENS = 32768
_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"

_COMMON = {
    "vocab_size": 49152,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "max_position_embeddings": CONTEXT_TOKENS,
    "initializer_range": 0.2,  # Large enough that wrong KV changes the tokens.
    "tie_word_embeddings": False,  # Tied, a random model repeats its last token whatever came before.
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 2,
}

# The ranges that these weights are drawn from. Transformers' own would leave the past with little effect.
_WEIGHT_RANGES = {
    "A_log": (-5.0, -3.0),  # With dt_bias, a state halves in some hundreds of tokens.
    "dt_bias": (-3.0, -2.0),
    "conv1d.weight": (-0.5, 0.5),
    "conv1d.bias": (-0.1, 0.1),
    "mixer.D": (0.1, 0.5),
    "sinks": (4.0, 6.0),  # A sink weighs about as much as a window of tokens.
}


@dataclass(frozen=True)
class Family:
    layers: str  # In words, for a report.
    model_type: str  # Transformers' name.
    settings: dict[str, Any]
    takes_images: bool = False


FAMILIES = {
    "llama": Family("full attention", "llama", {"num_hidden_layers": 4}),
    "gemma": Family(
        "five windowed layers to one full",
        "gemma4_text",
        {
            "num_hidden_layers": 6,
            "sliding_window": 128,
            "hidden_size_per_layer_input": 8,
            "vocab_size_per_layer_input": 49152,
        },
    ),
    "gpt-oss": Family(
        "windowed and full layers in turn, with sinks",
        "gpt_oss",
        {
            "num_hidden_layers": 4,
            "sliding_window": 128,
            "num_local_experts": 4,
            "num_experts_per_tok": 2,
            "max_position_embeddings": 131072,  # What its scaling of positions is made for.
        },
    ),
    "llama-4": Family(
        "three chunked layers to one full",
        "llama4_text",
        {"num_hidden_layers": 4, "attention_chunk_size": 128, "num_local_experts": 2, "intermediate_size_mlp": 64},
    ),
    "qwen3.5": Family(
        "three gated delta net layers to one full",
        "qwen3_5_text",
        {
            "num_hidden_layers": 4,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
            "linear_key_head_dim": 128,
            "linear_value_head_dim": 64,
        },
    ),
    "nemotron-h": Family(
        "three Mamba 2 layers to one full",
        "nemotron_h",
        {
            "hybrid_override_pattern": "MM-M*-",
            "mamba_num_heads": 8,
            "mamba_head_dim": 32,
            "ssm_state_size": 128,
            "n_groups": 2,
            "rescale_prenorm_residual": False,
        },
    ),
    "qwen-vl": Family(
        "full attention, with positions that depend on images", "qwen3_vl", {"num_hidden_layers": 4}, takes_images=True
    ),
}


def save_family(name: str, folder: Path, **settings: Any) -> Path:
    """Write the family's model to `folder`, the same each time. `settings` override its text model's config."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
    from transformers.utils.logging import disable_progress_bar

    family = FAMILIES[name]
    settings = _COMMON | family.settings | settings
    if name == "gemma":
        settings.setdefault("global_head_dim", settings["head_dim"])
    if family.takes_images:
        settings = with_vision(settings)
    model_class = AutoModelForImageTextToText if family.takes_images else AutoModelForCausalLM
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = model_class.from_config(AutoConfig.for_model(family.model_type, **settings))
        for weight_name, weight in model.named_parameters():
            for ending, (low, high) in _WEIGHT_RANGES.items():
                if weight_name.endswith(ending):
                    weight.uniform_(low, high)
            if name == "gemma" and weight_name.endswith("q_norm.weight"):
                weight.fill_(2 * len(weight) ** -0.5)  # Gemma 4 leaves the scaling of scores to this weight.
    disable_progress_bar()
    model.save_pretrained(folder)
    _save_tokenizer(folder)
    if family.takes_images:
        save_processor(folder)
    return folder


def _save_tokenizer(folder: Path) -> None:
    source = model_folder(_TOKENIZER)
    shutil.copyfile(source / "tokenizer.json", folder / "tokenizer.json")
    config = json.loads((source / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"model_max_length": CONTEXT_TOKENS}))
