"""The HTTP calls of `bench memory` and `bench directives`."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import httpx
from tokenizers import Tokenizer

from memplane.benchmarks.data import BenchmarkError
from memplane.benchmarks.timing import time_chat

T = TypeVar("T")
ANSWER_TOKENS = 24
DEADLINE_S = 600.0


class Answer(NamedTuple):
    text: str
    first_token_s: float
    reply: dict[str, Any]


class Client:
    def __init__(self, http: httpx.Client, url: str, tokenizer: Tokenizer) -> None:
        self.http = http
        self.url = url
        self.tokenizer = tokenizer

    def call(self, path: str, body: object = None) -> Any:
        """POST `body`, or GET without one."""
        reply = self.http.get(self.url + path) if body is None else self.http.post(self.url + path, json=body)
        if reply.is_error:
            raise BenchmarkError(f"{path} answered {reply.status_code}: {reply.text}")
        return reply.json()

    def count(self, text: str) -> int:
        return len(self.tokenizer.encode(text, add_special_tokens=False).ids)

    def ask(self, question: str, pasted: str = "", max_tokens: int = ANSWER_TOKENS, **options: Any) -> Answer:
        timed = time_chat(self.http, self.url, chat_body(question, pasted, max_tokens, options))
        return Answer(self.tokenizer.decode(timed.token_ids), timed.first_token_s, timed.last_chunk)

    def memory_text(self, **options: Any) -> str:
        """The capsules as the cluster puts them in a prompt, so that a caller can paste the same number of tokens."""
        body = {"prompt": "?", "max_tokens": 1, "return_token_ids": True, "memplane": options | {"cache": "off"}}
        tokens = self.call("/v1/completions", body)["choices"][0]["prompt_token_ids"]
        return self.tokenizer.decode(tokens).removesuffix("\n\n?")


def chat_body(question: str, pasted: str, max_tokens: int, options: dict[str, Any]) -> dict[str, Any]:
    messages = [{"role": "system", "content": pasted}] * bool(pasted) + [{"role": "user", "content": question}]
    return {"messages": messages, "max_tokens": max_tokens, "temperature": 0, "memplane": options}


def until(condition: Callable[[], T], what: str) -> T:
    deadline_s = time.monotonic() + DEADLINE_S
    while not (outcome := condition()):
        if time.monotonic() > deadline_s:
            raise BenchmarkError(f"In {DEADLINE_S:.0f} s, {what} did not happen. See the cluster's logs.")
        time.sleep(0.2)
    return outcome
