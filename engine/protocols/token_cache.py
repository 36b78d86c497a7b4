"""Tokenises only what is new in a prompt. An agent sends its whole history at every turn.

A fast tokenizer first splits its text at the added tokens, such as those that part a chat's messages, so the text can
be cut there with no change to the result.
"""

import hashlib
import re
import threading
from array import array
from collections import OrderedDict
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from memplane.engine.protocols.packed_tokens import PackedTokens

MAX_TOKENS = 32 << 20  # Four bytes each. An ingress of a large fleet has a thousand long conversations.
PIECE_CHARS = 256  # At least.
_OVERHEAD_TOKENS = 64  # What keeping one more piece costs.

SCOPE: ContextVar[str | None] = ContextVar("token_scope", default=None)
"""Requests share pieces only within it, or their speed would tell one of another's text. With None, nothing is kept."""


class TokenCache:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._cuts = _cuts(tokenizer)
        self._known: OrderedDict[bytes, array[int]] = OrderedDict()
        self._num_tokens = 0
        self._lock = threading.Lock()

    def encode(self, scope: str, text: str) -> list[int]:
        """As the tokenizer does, with no special tokens added. It blocks."""
        digest = hashlib.sha256(hashlib.sha256(scope.encode()).digest())
        pieces = {}
        for piece in self._pieces(text):
            digest.update(piece.encode())
            pieces[digest.digest()] = piece
        with self._lock:
            found = {key: self._known[key] for key in pieces if key in self._known}
        if new := [key for key in pieces if key not in found]:
            encoded = self._tokenizer([pieces[key] for key in new], add_special_tokens=False, verbose=False)
            found |= {key: array("I", ids) for key, ids in zip(new, encoded["input_ids"], strict=True)}
        tokens = array("I")
        with self._lock:
            for key in pieces:
                tokens += found[key]
                self._keep(key, found[key])
        return PackedTokens(tokens)

    def _pieces(self, text: str) -> Iterator[str]:
        start = 0
        while self._cuts and (cut := self._cuts.search(text, start + PIECE_CHARS)):
            yield text[start : cut.start()]
            start = cut.start()
        yield text[start:]

    def _keep(self, key: bytes, tokens: "array[int]") -> None:
        if self._known.pop(key, None) is None:
            self._num_tokens += len(tokens) + _OVERHEAD_TOKENS
        self._known[key] = tokens
        while self._num_tokens > MAX_TOKENS:
            self._num_tokens -= len(self._known.popitem(last=False)[1]) + _OVERHEAD_TOKENS


def _cuts(tokenizer: Any) -> re.Pattern[str] | None:
    """Finds the added tokens that are found whatever comes before them."""
    if not getattr(tokenizer, "is_fast", False) or getattr(tokenizer, "split_special_tokens", True):
        return None
    added = tokenizer.added_tokens_decoder.values()
    if any(token.lstrip or token.single_word for token in added):
        return None
    inner = {char for token in added for char in token.content[1:]}
    safe = [token.content for token in added if not token.normalized and token.content[0] in {"<", "["} - inner]
    return re.compile("|".join(map(re.escape, safe))) if safe else None
