"""What a benchmark reads from a model's folder."""

import json
from collections.abc import Callable
from typing import NamedTuple

from tokenizers import Tokenizer

from memplane.benchmarks.data import BenchmarkError
from memplane.engine.config import count_gpus
from memplane.engine.download import model_folder


class KvShape(NamedTuple):
    layers: int
    heads: int
    head_size: int
    dtype: str

    @property
    def token_bytes(self) -> int:
        return 2 * self.layers * self.heads * self.head_size * (4 if self.dtype == "float32" else 2)


def kv_shape(name: str, dtype: str | None = None) -> KvShape:
    config = json.loads((model_folder(name) / "config.json").read_text())
    try:
        heads = config.get("num_key_value_heads") or config["num_attention_heads"]
        head_size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
        return KvShape(
            config["num_hidden_layers"], heads, head_size, dtype or ("bfloat16" if count_gpus() else "float32")
        )
    except KeyError:
        raise BenchmarkError(f"The size of {name}'s KV is not in its config.json. Choose another model.") from None


def tokenizer_of(name: str) -> Tokenizer:
    if not (path := model_folder(name) / "tokenizer.json").exists():
        raise BenchmarkError(f"{path} is missing. Choose a model that has one.")
    return Tokenizer.from_file(str(path))


def token_counter(name: str) -> Callable[[str], int]:
    tokenizer = tokenizer_of(name)
    return lambda text: len(tokenizer.encode(text, add_special_tokens=False).ids)
