"""Real engines whose sampled tokens are overwritten from a script. The prompt, its KV and the parsers stay real."""

import json
from collections import deque
from functools import partial
from typing import NamedTuple


class Turn(NamedTuple):
    replica: str
    prompt: str


def tool_call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


class ScriptedEngines:
    """Of a LocalCluster with one model, which has `enable_trace_replay`. No replica serves two turns in a row."""

    def __init__(self, cluster, tokenizer):
        self.turns = []
        self._replies = deque()
        self._tokenizer = tokenizer
        for replica, server in cluster.replica_servers.items():
            # Any earlier, and vLLM would end the reply for its length, and refuse a grammar beside the script.
            core = server.engine._llm.engine_core
            core.add_request_async = partial(self._add_request, replica, core.add_request_async)
        self._router = cluster.ingress._models[0].router
        self._router.assign = partial(self._assign, self._router.assign)

    def will_say(self, replies):
        """Each is a text, or a function from the prompt to one."""
        self.turns = []
        self._replies = deque(replies)

    async def _add_request(self, replica, add_request, request):
        prompt = self._tokenizer.decode(request.prompt_token_ids)
        self.turns.append(Turn(replica, prompt))
        reply = self._replies.popleft() if self._replies else "The script has ended."
        tokens = self._tokenizer.encode(reply(prompt) if callable(reply) else reply, add_special_tokens=False)
        request.sampling_params.trace_decode_token_ids = [*tokens, self._tokenizer.eos_token_id]
        await add_request(request)

    def _assign(self, assign, prompt, now_s, among=()):
        last = self.turns[-1].replica if self.turns else None
        return assign(prompt, now_s, [each for each in self._router.replicas.values() if each.id != last])
