"""Finds the token from which a request may leave no KV: where its caller said, or where its reply opens a scope."""

from vllm.v1.request import Request

from memplane.engine.connector.options import ScopeStartTokens, options_of


class _Watch:
    def __init__(self, request: Request, openers: ScopeStartTokens) -> None:
        self.whole, self.heads, self.tails = map(frozenset, openers)
        self.position = request.num_prompt_tokens


class Scratch:
    def __init__(self) -> None:
        self._watches: dict[str, _Watch] = {}

    def admit(self, request: Request) -> None:
        if openers := options_of(request).openers:
            self._watches[request.request_id] = _Watch(request, openers)

    def first_token(self, request: Request) -> int | None:
        if (given := options_of(request).scratch_from) is not None:
            return given
        if watch := self._watches.get(request.request_id):
            tokens = request.all_token_ids
            while watch.position < request.num_tokens:
                token = tokens[watch.position]
                before = tokens[watch.position - 1]
                if token in watch.whole or (token in watch.tails and before in watch.heads):
                    return watch.position
                watch.position += 1
        return None

    def forget(self, request: Request) -> None:
        self._watches.pop(request.request_id, None)
