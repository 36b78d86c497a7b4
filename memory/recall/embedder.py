"""Turns text into unit vectors with a sentence encoder, on the CPU. The model is loaded when it is first needed."""

import json
import re
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from memplane.engine.download import ModelError, model_folder
from memplane.storage.capsule_tables import Embedding
from memplane.wire.errors import ApiError

FORMAT = 2
"""Of stored embeddings. A new one has every capsule embedded again."""
MAX_TOKENS = 512
MAX_CHARS = 16 * MAX_TOKENS
CHARS_PER_BATCH = 4000
TEXTS_PER_BATCH = 32
# The E5 models need these, and say so only in their cards.
_E5 = re.compile(r"(?:^|[/-])e5-(?:small|base|large)(?!.*instruct)", re.IGNORECASE)
_E5_PROMPTS = {"query": "query: ", "passage": "passage: "}


class Embedder(Protocol):
    name: str

    def embed(self, texts: Sequence[str]) -> Sequence[Embedding]: ...


def signature(model_name: str) -> str:
    """What a capsule's `embedder` is, once that model has embedded it."""
    return f"{model_name}#{FORMAT}"


class _Model(NamedTuple):
    tokenizer: Any
    encoder: Any
    max_tokens: int
    pooling: dict[str, Any]
    prompts: dict[str, str]


class SentenceEncoder:
    """A Transformers encoder, with the pooling and the prefixes that its Sentence Transformers files name."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._lock = threading.Lock()
        self._loaded: _Model | None = None

    def embed(self, texts: Sequence[str]) -> Sequence[Embedding]:
        """As passages. Of each, the first MAX_TOKENS count."""
        return self._embed(texts, "document", "passage")

    def embed_queries(self, texts: Sequence[str]) -> Sequence[Embedding]:
        return self._embed(texts, "query")

    def _embed(self, texts: Sequence[str], *prompt_names: str) -> list[Embedding]:
        order = sorted(range(len(texts)), key=lambda index: -len(texts[index]))  # Like lengths need little padding.
        vectors: dict[int, Embedding] = {}
        while len(vectors) < len(texts):
            start = len(vectors)
            count = min(TEXTS_PER_BATCH, 1 + CHARS_PER_BATCH // (1 + len(texts[order[start]])))
            batch = order[start : start + count]
            embedded = self._run([texts[index][:MAX_CHARS] for index in batch], prompt_names)
            vectors.update(zip(batch, embedded, strict=True))
        return [vectors[index] for index in range(len(texts))]

    def _run(self, texts: list[str], prompt_names: Sequence[str]) -> Embedding:
        import torch

        with self._lock:  # A tokenizer takes one caller at a time.
            model = self._loaded = self._loaded or self._load()
            prefix = next(filter(None, map(model.prompts.get, prompt_names)), "")
            options = {"padding": True, "truncation": True, "max_length": model.max_tokens, "return_tensors": "pt"}
            inputs = model.tokenizer([prefix + text for text in texts], **options)
        with torch.inference_mode():
            states = model.encoder(**inputs).last_hidden_state
            mask = inputs["attention_mask"]
            if model.pooling.get("pooling_mode_cls_token"):
                pooled = states[:, 0]
            elif model.pooling.get("pooling_mode_lasttoken"):
                pooled = states[torch.arange(len(states)), mask.sum(1) - 1]
            else:
                pooled = (states * mask.unsqueeze(-1)).sum(1)
            return torch.nn.functional.normalize(pooled).numpy().astype(np.float32)

    def _load(self) -> _Model:
        from transformers import AutoModel, AutoTokenizer

        try:
            folder = model_folder(self.name)
            tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="right")
            encoder = AutoModel.from_pretrained(folder, dtype="auto").eval()
            pooling = _settings(folder / "1_Pooling" / "config.json")
            prompts = _settings(folder / "config_sentence_transformers.json").get("prompts")
        except (ModelError, OSError, ValueError) as error:
            raise ApiError(503, f"memory.embedding_model cannot be loaded. {error}") from None
        _compute_in_float32(encoder)
        prompts = prompts or (_E5_PROMPTS if _E5.search(self.name) else {})
        return _Model(tokenizer, encoder, min(MAX_TOKENS, tokenizer.model_max_length), pooling, prompts)


def _settings(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if path.is_file() else {}


def _compute_in_float32(encoder: Any) -> None:
    """The table of tokens is most of a multilingual model, and is only looked up. It stays as its file has it."""
    table = encoder.get_input_embeddings()
    table.register_forward_hook(lambda module, inputs, output: output.float())
    for parameter in encoder.parameters():
        if parameter is not table.weight:
            parameter.data = parameter.data.float()
