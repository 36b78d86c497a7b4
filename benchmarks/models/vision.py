"""What turns a tiny text model into Qwen3-VL: a vision tower, a processor, image tokens and a chat template."""

import json
from pathlib import Path
from typing import Any

# These take the places of tokens that SmolLM2 keeps for source code, so that the vocabulary stays the same size.
_RENAMED_TOKENS = {
    "<repo_name>": "<|vision_start|>",
    "<reponame>": "<|vision_end|>",
    "<file_sep>": "<|image_pad|>",
    "<filename>": "<|video_pad|>",
}
_TOKEN_IDS = {"vision_start_token_id": 3, "vision_end_token_id": 4, "image_token_id": 5, "video_token_id": 6}

# A token stands for 32 by 32 pixels, and an image is scaled to between 4 and 256 tokens.
_PROCESSOR = {
    "processor_class": "Qwen3VLProcessor",
    "patch_size": 16,
    "merge_size": 2,
    "temporal_patch_size": 2,
    "image_mean": [0.5] * 3,  # Without these vLLM would leave pixels as they are, and Transformers would not.
    "image_std": [0.5] * 3,
    "size": {"shortest_edge": 4 * 32 * 32, "longest_edge": 256 * 32 * 32},
}

_CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\n' }}"
    "{% if message['content'] is string %}{{ message['content'] }}{% else %}"
    "{% for part in message['content'] %}"
    "{{ part['text'] if part['type'] == 'text' else '<|vision_start|><|image_pad|><|vision_end|>' }}"
    "{% endfor %}{% endif %}"
    "{{ '<|im_end|>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)


def with_vision(text: dict[str, Any]) -> dict[str, Any]:
    """Return the settings of the whole model, given those of its text model."""
    num_pairs = text["head_dim"] // 2
    rope = {
        "rope_type": "default",
        "rope_theta": 10_000.0,
        "mrope_interleaved": True,
        "mrope_section": [num_pairs - 2 * (num_pairs // 3), num_pairs // 3, num_pairs // 3],  # Time, row, column.
    }
    vision = {
        "depth": 2,
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_heads": 2,
        "out_hidden_size": text["hidden_size"],
        "num_position_embeddings": 64,
        "deepstack_visual_indexes": [0],
        "initializer_range": text["initializer_range"],
    }
    return {"text_config": {"rope_parameters": rope} | text, "vision_config": vision} | _TOKEN_IDS


def save_processor(folder: Path) -> None:
    """Write the processor's files, and change SmolLM2's tokenizer, which is in `folder` already, to go with them."""
    for path in folder.glob("tokenizer*.json"):
        text = path.read_text(encoding="utf-8")
        for old, new in _RENAMED_TOKENS.items():
            text = text.replace(f'"{old}"', f'"{new}"')
        path.write_text(text, encoding="utf-8")
    (folder / "chat_template.jinja").write_text(_CHAT_TEMPLATE)
    for name, kind in {
        "preprocessor_config.json": {"image_processor_type": "Qwen2VLImageProcessor"},
        "video_preprocessor_config.json": {"video_processor_type": "Qwen3VLVideoProcessor"},
    }.items():
        (folder / name).write_text(json.dumps(_PROCESSOR | kind))
