"""An OpenAI-compatible server, and what it turns out to accept."""

import math
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import httpx

from memplane.benchmarks.data import BenchmarkError

SILENCE_S = 900.0
CHAT_PATH = "/v1/chat/completions"
_MARGIN = 1.15


@dataclass(frozen=True)
class Endpoint:
    urls: tuple[str, ...]
    """Of equal servers."""
    model: str = ""
    key: str = field(default="", repr=False)
    context: int | None = None
    chunk_tokens: int = 16
    """The ceiling on reuse is rounded down to these."""
    is_sticky: bool = True
    """A session keeps to one of `urls`. If not, requests take them in turn."""
    knows_vllm_fields: bool = True
    salt: str = field(default_factory=lambda: secrets.token_hex(8))
    """So that no run reuses what another left."""

    @property
    def headers(self) -> dict[bytes, bytes]:
        given = {b"authorization": f"Bearer {self.key}".encode()} if self.key else {}
        return given | {b"content-type": b"application/json"}

    def body(self, messages: list[Any], max_tokens: int, *, is_exact: bool) -> dict[str, Any]:
        body = {"model": self.model, "messages": messages, "max_tokens": max_tokens, "temperature": 0}
        own = {"ignore_eos": is_exact, "return_token_ids": True, "cache_salt": self.salt}
        return body | own if self.knows_vllm_fields else body


def discover(endpoint: Endpoint) -> Endpoint:
    """Fills in the model and its context, and warms up each server."""
    listing = _call(endpoint, "/v1/models")
    try:
        cards = {card["id"]: card.get("max_model_len") for card in listing.json()["data"]}
    except (ValueError, KeyError, TypeError, AttributeError):
        cards = {}
    if not (model := endpoint.model or next(iter(cards), "")):
        raise BenchmarkError(f"{_described(listing)}, and no list of models. Check --url, or give --model.")
    endpoint = replace(endpoint, model=model, context=endpoint.context or cards.get(model))
    if _ask(endpoint, "Hello.").status_code in (400, 422):
        endpoint = replace(endpoint, knows_vllm_fields=False)
    for url in endpoint.urls:
        _prompt_tokens(replace(endpoint, urls=(url,)), "Hello.")
    return endpoint


def estimator(endpoint: Endpoint, sample: str) -> Callable[[str], int]:
    """Counts tokens with no tokenizer, from what the server makes of `sample`. It errs on the high side."""
    num_tokens = _prompt_tokens(endpoint, f"Hello. {sample}") - _prompt_tokens(endpoint, "Hello.")
    per_char = _MARGIN * num_tokens / len(sample) if num_tokens > 0 and sample else 0.4
    return lambda text: math.ceil(per_char * len(text))


def _prompt_tokens(endpoint: Endpoint, text: str) -> int:
    reply = _ask(endpoint, text)
    try:
        return int((reply.raise_for_status().json().get("usage") or {}).get("prompt_tokens", 0))
    except (httpx.HTTPStatusError, ValueError, TypeError, AttributeError):
        raise BenchmarkError(f"{_described(reply)}. Check --url and --model.") from None


def _ask(endpoint: Endpoint, text: str) -> httpx.Response:
    return _call(endpoint, CHAT_PATH, endpoint.body([{"role": "user", "content": text}], 1, is_exact=False))


def _call(endpoint: Endpoint, path: str, body: object = None) -> httpx.Response:
    timeout = httpx.Timeout(SILENCE_S, connect=10)
    try:
        # With a transport given, httpx uses no proxy, whose time would count as the server's.
        with httpx.Client(transport=httpx.HTTPTransport(), headers=endpoint.headers, timeout=timeout) as http:
            reply = http.request("POST" if body else "GET", endpoint.urls[0] + path, json=body)
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise BenchmarkError(f"The server did not answer ({error}). Check --url, as in http://HOST:8000.") from None
    if reply.status_code in (401, 403):
        raise BenchmarkError(f"{_described(reply)}. Set MEMPLANE_API_KEY to a key of that server.")
    return reply


def _described(reply: httpx.Response) -> str:
    return f"{reply.url.path} answered {reply.status_code} with {reply.text[:200]!r}"
