"""Turns text into unit vectors with a sentence encoder, on the CPU. The model is loaded when it is first needed."""

import threading
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from memplane.engine.download import ModelError, model_folder
from memplane.storage.capsule_tables import Embedding
from memplane.wire.errors import ApiError

MAX_TOKENS = 256
MAX_CHARS = 16 * MAX_TOKENS
TEXTS_PER_BATCH = 16


class Embedder(Protocol):
    name: str

    def embed(self, texts: Sequence[str]) -> Sequence[Embedding]: ...


class SentenceEncoder:
    """The mean of a Transformers encoder's last hidden states."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._lock = threading.Lock()
        self._loaded: tuple[Any, Any] | None = None

    def embed(self, texts: Sequence[str]) -> Sequence[Embedding]:
        order, vectors = sorted(range(len(texts)), key=lambda index: len(texts[index])), dict[int, Embedding]()
        for start in range(0, len(order), TEXTS_PER_BATCH):  # Texts of like length need little padding.
            batch = order[start : start + TEXTS_PER_BATCH]
            vectors.update(zip(batch, self._embed([texts[index][:MAX_CHARS] for index in batch]), strict=True))
        return [vectors[index] for index in range(len(texts))]

    def _embed(self, texts: list[str]) -> Embedding:
        import torch

        with self._lock:  # A tokenizer takes one caller at a time.
            tokenizer, model = self._loaded = self._loaded or self._load()
            inputs = tokenizer(texts, padding=True, truncation=True, max_length=MAX_TOKENS, return_tensors="pt")
        with torch.inference_mode():
            sums = (model(**inputs).last_hidden_state * inputs["attention_mask"].unsqueeze(-1)).sum(1)
            return torch.nn.functional.normalize(sums).numpy().astype(np.float32)

    def _load(self) -> tuple[Any, Any]:
        from transformers import AutoModel, AutoTokenizer

        try:
            folder = model_folder(self.name)
            return AutoTokenizer.from_pretrained(folder), AutoModel.from_pretrained(folder, dtype="float32").eval()
        except (ModelError, OSError, ValueError) as error:
            raise ApiError(503, f"memory.embedding_model cannot be loaded. {error}") from None
