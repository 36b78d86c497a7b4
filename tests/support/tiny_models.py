"""Models with random weights and SmolLM2's tokenizer. They say nothing sensible, and say it quickly."""

import shutil

from memplane.engine.download import model_folder

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# In float32 a block of 32 tokens takes 512 KiB, so a chunk is two blocks.
CHUNK_TOKENS = 64
BLOCK_BYTES = 512 << 10


def save_tiny_model(folder, model_type="llama", seed=0, **settings):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(seed)
    config = AutoConfig.for_model(
        model_type,
        vocab_size=49152,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=4,
        max_position_embeddings=2048,
        initializer_range=0.2,  # Large enough that wrong KV changes the tokens.
        bos_token_id=1,
        eos_token_id=2,
        **({} if "kv_lora_rank" in settings else {"head_dim": 128}),
        **settings,
    )
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    for path in model_folder(SMALL).glob("tokenizer*.json"):
        shutil.copy(path, folder)
    return folder
