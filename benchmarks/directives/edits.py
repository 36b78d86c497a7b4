"""An early edit in a long context, spliced and recomputed: the time to the first token, and the answers."""

import statistics
import time
import uuid
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from memplane.benchmarks.client import Client
from memplane.benchmarks.directives.conversations import Chat
from memplane.benchmarks.directives.stored_kv import first_layer
from memplane.benchmarks.model_files import KvShape
from memplane.benchmarks.timing import Timed, time_chat

ANSWER_TOKENS = 16
REPLACEMENT = "<returncode>1</returncode>\n<output>\nNo such file or directory.\n</output>"
QUESTIONS = ["What is your next command?", "What did the first command print?", "Sum up what you have found."]


class Edits:
    def __init__(self, client: Client) -> None:
        self._client = client
        self.ttfts_s: dict[str, list[float]] = defaultdict(list)
        self.lengths: list[int] = []
        self._outcomes: dict[str, list[bool]] = defaultdict(list)

    def figures(self) -> dict[str, float]:
        ttft_s = {f"{name}_ttft_s": statistics.median(times_s) for name, times_s in self.ttfts_s.items()}
        shares = {name: statistics.mean(outcomes) for name, outcomes in self._outcomes.items()}
        return {"recompute_over_splice": ttft_s["recompute_ttft_s"] / ttft_s["splice_ttft_s"], **ttft_s, **shares}

    def run(self, chat: Chat) -> None:
        """The first tool result is replaced, in forks of a session that has been computed."""
        salt = uuid.uuid4().hex
        answers = dict[str, list[list[int]]]()
        base = self._computed(chat, salt)
        for mode in ("original", "splice", "recompute"):
            session = self._edited(base, chat, mode)
            answers[mode] = []
            for question in QUESTIONS:
                time.sleep(0.5)
                timed = self._ask([_user(question)], salt, session=session)
                answers[mode].append(timed.token_ids)
                self._client.call(f"/v1/sessions/{session}/rollback", {"messages": len(chat)})
                if question == QUESTIONS[0]:
                    self.ttfts_s[mode].append(timed.first_token_s)
                    self._outcomes["marked_exact_unless_spliced"].append(
                        timed.last_chunk["memplane"]["exact"] == (mode != "splice")
                    )
        fresh = self._ask([*_replaced(chat), _user(QUESTIONS[0])], salt, cache="off")
        self.lengths.append(fresh.last_chunk["usage"]["prompt_tokens"])
        self._outcomes["recompute_equals_fresh"].append(fresh.token_ids == answers["recompute"][0])
        for original, spliced, edited in zip(*answers.values(), strict=True):
            self._outcomes["splice_agrees_with_edited"].append(spliced == edited)
            self._outcomes["splice_agrees_with_original"].append(spliced == original)
            self._outcomes["original_agrees_with_edited"].append(original == edited)

    def key_error(self, chat: Chat, disk: Path, shape: KvShape) -> float:
        """The largest difference between spliced and fresh KV in the first layer, over its largest number."""
        client = self._client
        salt = uuid.uuid4().hex
        session = self._edited(self._computed(chat, salt), chat, "splice")
        flush = partial(client.call, "/v1/cluster/flush", {})
        pin = partial(client.call, f"/v1/sessions/{session}/directives", {"directives": [{"op": "pin", "ttl_s": 5}]})
        spliced = first_layer(disk, shape, flush, pin)  # Only a pin puts the whole of it in the pool.
        fresh = first_layer(disk, shape, flush, partial(self._ask, _replaced(chat), uuid.uuid4().hex))
        return float(np.abs(spliced - fresh[: len(spliced)]).max() / np.abs(fresh).max())

    def _computed(self, chat: Chat, salt: str) -> str:
        session = self._client.call("/v1/sessions", {})["id"]
        self._ask(chat, salt, 1, session=session)
        self._client.call(f"/v1/sessions/{session}/rollback", {"messages": len(chat)})
        return session

    def _edited(self, base: str, chat: Chat, mode: str) -> str:
        session = self._client.call(f"/v1/sessions/{base}/fork", {})["id"]
        index = _first_result(chat)
        if mode != "original":
            edit = {"op": "replace", "messages": [index, index + 1], "content": REPLACEMENT, "mode": mode}
            self._client.call(f"/v1/sessions/{session}/directives", {"directives": [edit], "warm": False})
        return session

    def _ask(self, messages: Chat, salt: str, max_tokens: int = ANSWER_TOKENS, **options: Any) -> Timed:
        body = {
            "messages": messages,
            "max_tokens": max_tokens,
            "temperature": 0,
            "cache_salt": salt,
            "memplane": options,
        }
        return time_chat(self._client.http, self._client.url, body)


def _user(text: str) -> dict[str, Any]:
    return {"role": "user", "content": text}


def _first_result(chat: Chat) -> int:
    return [message["role"] for message in chat].index("tool")


def _replaced(chat: Chat) -> Chat:
    return [
        each | {"content": REPLACEMENT} if index == _first_result(chat) else each for index, each in enumerate(chat)
    ]
