"""A whole conversation with old tool output cut: by a session's policy, and by a client that makes the same cuts."""

import time
import uuid
from collections import Counter
from typing import Any

from memplane.benchmarks.client import Client
from memplane.benchmarks.data import BenchmarkError
from memplane.benchmarks.directives.conversations import Chat
from memplane.memory.sessions.conversation import CUT_MARK
from memplane.memory.sessions.schema import CutToolOutput

POLICY = CutToolOutput(mode="splice")


def cut(chat: Chat) -> Chat:
    replies = [index for index, message in enumerate(chat) if message["role"] == "assistant"]
    end = replies[-POLICY.after_turns] if len(replies) >= POLICY.after_turns else 0
    keep = POLICY.keep_chars
    return [
        each | {"content": each["content"][:keep] + CUT_MARK}
        if index < end and each["role"] == "tool" and len(each["content"]) > keep + len(CUT_MARK)
        else each
        for index, each in enumerate(chat)
    ]


def turn_ends(chat: Chat) -> list[int]:
    return [index for index, message in enumerate(chat) if message["role"] == "assistant"]


def replay(client: Client, chat: Chat) -> Counter[str]:
    """Each turn generates one token, which is then rolled back in favour of the recorded reply."""
    session = client.call("/v1/sessions", {"policies": {"cut_tool_output": POLICY.model_dump()}})["id"]
    ends = turn_ends(chat)
    totals = Counter[str]()
    prompts = dict[str, list[list[int]]]()
    for name in ("session", "client"):
        fields = {"max_tokens": 1, "cache_salt": uuid.uuid4().hex, "return_token_ids": True}
        began_s = time.time()
        prompts[name] = []
        for first, end in zip([0, *ends], ends, strict=False):
            own = {"messages": chat[first:end], "memplane": {"session": session}}
            body: dict[str, Any] = own if name == "session" else {"messages": cut(chat[:end])}
            prompts[name].append(client.call("/v1/chat/completions", fields | body)["prompt_token_ids"])
            if name == "session":
                client.call(f"/v1/sessions/{session}/rollback", {"messages": end})
        totals[f"{name}_prefilled"] = _prefilled_since(client, began_s)
    if prompts["session"] != prompts["client"]:
        raise BenchmarkError("The session's prompts differ from the client's, so they cannot be compared.")
    return totals + Counter(turns=len(ends))


def _prefilled_since(client: Client, since_s: float) -> int:
    """By every request that an engine ran, the cluster's own included."""
    total = 0
    after = ""
    while True:
        page = client.call(f"/v1/requests?limit=100{after}")
        records = [record for record in page["data"] if record["created"] >= since_s]
        total += sum(record["prompt_tokens"] - sum(record["reused"].values()) for record in records)
        if len(records) < len(page["data"]) or not page["has_more"]:
            return total
        after = f"&after={records[-1]['id']}"
