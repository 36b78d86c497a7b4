"""A scripted stand-in for a model: it says what the test tells it to, and so shows nothing about real models."""

import asyncio
import json


class ScriptedModel:
    """Gives its answers in order: a dict as JSON, a string as cut-off output, an exception by raising it.

    Once they run out it hangs, like a model that is stuck.
    """

    def __init__(self, *answers, context=4096):
        self.context = context
        self.answers = list(answers)
        self.requests = []

    async def __call__(self, tenant, body):
        self.requests.append((tenant, body))
        if not self.answers:
            await asyncio.Event().wait()
        answer = self.answers.pop(0)
        if isinstance(answer, Exception):
            raise answer
        cut = isinstance(answer, str)
        message = {"role": "assistant", "content": answer if cut else json.dumps(answer)}
        return {
            "choices": [{"message": message, "finish_reason": "length" if cut else "stop"}],
            "usage": {"prompt_tokens": 100, "completion_tokens": 10, "prompt_tokens_details": {"cached_tokens": 64}},
            "memplane": {"replica": "scripted", "reused": {"dram": 64}},
            "context": self.context,
            "kv": {"node": "scripted", "keys": [f"{len(self.requests):032x}"]},
        }


def note_script(ticket="T-1001", text="The printer jams.", agrees=True):
    """The answers that take the helpdesk example from start to end."""
    return [
        {"read": ["notes.read_ticket"], "act": ["notes.write_note"]},
        {"ticket": ticket},
        {"ticket": ticket, "text": text},
        {"claims_approval": False},
        {"agrees": agrees},
        {"report": "Filed."},
    ]
