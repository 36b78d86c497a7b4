"""The memory's encoder, for callers' own texts. It refuses a text that the encoder would cut."""

import asyncio
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from transformers import AutoTokenizer

from memplane.engine.download import ModelError, model_folder
from memplane.memory.recall.embedder import MAX_CHARS, MAX_TOKENS, TEXTS_PER_BATCH, Embedder
from memplane.storage.capsule_tables import Embedding
from memplane.wire.errors import ApiError
from memplane.wire.fair_threads import FairThreads

PREFIX_TOKENS = 12  # Room for what some encoders put first, such as "passage: ".
MAX_TOTAL_TOKENS = 300_000
MAX_WAITING = 256


class Embedded(NamedTuple):
    vectors: list[Embedding]
    num_tokens: int


class Embeddings:
    def __init__(self, embedder: Embedder) -> None:
        self._embedder = embedder
        path = Path(embedder.name)
        self.name = path.name if path.is_absolute() else embedder.name
        """Of a folder, only the last part."""
        self._threads = FairThreads("embeddings", 1, MAX_WAITING)  # Not memory's, or a bulk load would delay recall.
        self._lock = threading.Lock()
        self._tokenizer: Any = None

    async def embed(self, texts: Sequence[str]) -> Embedded:
        """If it is cancelled, the work ends with the batch that is under way. Raises ApiError."""
        is_over = threading.Event()
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, self._embed, texts, is_over)
        finally:
            is_over.set()

    def _embed(self, texts: Sequence[str], is_over: threading.Event) -> Embedded:
        num_tokens = 0
        for index, text in enumerate(texts):
            num_tokens += self._count_tokens(text, f"input.{index}")
            if num_tokens > MAX_TOTAL_TOKENS:
                raise ApiError(400, f"The texts have over {MAX_TOTAL_TOKENS:,} tokens in all. Send fewer.", "input")
        vectors: list[Embedding] = []
        while len(vectors) < len(texts) and not is_over.is_set():
            vectors += self._embedder.embed(texts[len(vectors) : len(vectors) + TEXTS_PER_BATCH])
        return Embedded(vectors, num_tokens)

    def _count_tokens(self, text: str, where: str) -> int:
        if len(text) > MAX_CHARS:
            raise ApiError(400, f"{where} has {len(text)} characters, and the most is {MAX_CHARS}. Split it.", where)
        with self._lock:  # A tokenizer takes one caller at a time.
            if self._tokenizer is None:
                self._tokenizer = self._load()
            count = len(self._tokenizer.encode(text, verbose=False))
        most = min(MAX_TOKENS, self._tokenizer.model_max_length) - PREFIX_TOKENS
        if count > most:
            raise ApiError(400, f"{where} has {count} tokens, and the most is {most}. Split it.", where)
        return count

    def _load(self) -> Any:
        try:
            return AutoTokenizer.from_pretrained(model_folder(self._embedder.name))
        except (ModelError, OSError, ValueError) as error:
            raise ApiError(503, f"memory.embedding_model cannot be loaded. {error}") from None
