"""Tenants' rates of tokens. Every ingress keeps each whole bucket, and takes from it what any of them has spent.

A bucket is one number: the time by which the rate will have paid for all that was spent. It is empty while that is
over a minute away.

A request costs its `usage`, each of `n` replies included. One that is abandoned, or fails after its first token, costs
its prompt and what had been generated. A workflow's calls cost the same, but are never refused. Counting tokens,
warming and the prefill of a splice cost nothing.

No request waits for another ingress or the database. So a tenant can get ahead of its rate by the last request that
each ingress let in, what open replies generate beyond MOST_HELD_TOKENS, what its accepted workflows go on to use,
UNTOLD_SHARE of a minute, and what is let in while the ingresses' messages are on their way (about 20 ms).
"""

import math
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from prometheus_client import Counter

from memplane.cluster.serving.model_call import ModelCall
from memplane.wire.errors import ApiError

MINUTE_S = 60.0
MOST_HELD_TOKENS = 1024  # Agents ask for far longer replies than they get.
UNTOLD_SHARE = 0.05  # Of a minute's tokens, over all ingresses. Past this they tell each other at once.
_LIMIT_FIELDS = ("max_completion_tokens", "max_output_tokens", "max_tokens")
_REFUSED = Counter("memplane_rate_limited", "Requests that were refused for passing their tenant's rate limit.")


class TokensSpent(NamedTuple):
    num_tokens: int
    """Below 0 if more was given back."""
    since_s: float
    """Unix time. What is heard of late has been paid for meanwhile."""


def add_spent(spending: dict[str, TokensSpent], tenant: str, spent: TokensSpent) -> int:
    """Returns the tenant's new sum."""
    earlier = spending.get(tenant, TokensSpent(0, spent.since_s))
    spending[tenant] = TokensSpent(earlier.num_tokens + spent.num_tokens, earlier.since_s)
    return spending[tenant].num_tokens


class TokenRates:
    def __init__(self, per_minute: Mapping[str, int], num_ingresses: int, clock: Callable[[], float] = time.time):
        """`per_minute` has only the tenants that have a rate."""
        self.per_minute = per_minute
        self.paid_by_s: dict[str, float] = {}
        self.on_spending: Callable[[bool], object] = bool
        """Takes whether the other ingresses should hear at once."""
        self._num_ingresses = num_ingresses
        self._clock = clock
        self._untold: dict[str, TokensSpent] = {}

    def check(self, tenant: str) -> None:
        """Raises ApiError while the tenant has no tokens left."""
        if tenant not in self.paid_by_s:
            return
        over_s = self.paid_by_s[tenant] - self._clock() - MINUTE_S
        if over_s >= 0:
            _REFUSED.inc()
            wait_s = math.floor(over_s) + 1
            cause = f"This tenant has used its {self.per_minute[tenant]:,} tokens a minute."
            raise ApiError(429, f"{cause} Retry in {wait_s} s, or raise its `tokens_per_minute`.", None, wait_s)

    def spend(self, tenant: str, num_tokens: int) -> None:
        if num_tokens:
            spent = TokensSpent(num_tokens, self._clock())
            self._apply(tenant, spent)
            num_untold = add_spent(self._untold, tenant, spent)
            self.on_spending(abs(num_untold) * self._num_ingresses > UNTOLD_SHARE * self.per_minute[tenant])

    def take_untold(self) -> dict[str, TokensSpent]:
        untold = self._untold
        self._untold = {}
        return untold

    def hear(self, spending: Mapping[str, TokensSpent], paid_by_s: Mapping[str, float]) -> None:
        """From another ingress, which during an upgrade may have other tenants."""
        for tenant in spending.keys() & self.per_minute.keys():
            self._apply(tenant, spending[tenant])
        for tenant in paid_by_s.keys() & self.per_minute.keys():
            self.paid_by_s[tenant] = max(self.paid_by_s.get(tenant, 0), paid_by_s[tenant])

    def _apply(self, tenant: str, spent: TokensSpent) -> None:
        start_s = max(self.paid_by_s.get(tenant, 0), min(spent.since_s, self._clock()))
        self.paid_by_s[tenant] = start_s + MINUTE_S * spent.num_tokens / self.per_minute[tenant]


class TokenCharge:
    """Of one model request. It pays ahead for its prompts and a part of their replies, and settles at its end."""

    def __init__(self, rates: TokenRates, call: ModelCall, body: Mapping[str, Any]) -> None:
        self._rates = rates
        self._call = call
        limit = next((body[name] for name in _LIMIT_FIELDS if body.get(name) is not None), None)
        self._held_each = _count(body.get("n"), 1) * min(_count(limit, MOST_HELD_TOKENS), MOST_HELD_TOKENS)
        self._prompt_tokens = 0
        self._paid_tokens = 0

    def take_prompt(self, num_tokens: int) -> None:
        """Raises ApiError, but only for its first prompt: a request is served whole or not at all."""
        if self._call.may_be_refused and not self._paid_tokens:
            self._rates.check(self._call.tenant)
        self._prompt_tokens += num_tokens
        self._paid_tokens += num_tokens + self._held_each
        self._rates.spend(self._call.tenant, num_tokens + self._held_each)

    def settle(self) -> None:
        call = self._call
        is_free = not call.served and (call.refusal or not call.attempts)
        num_used = 0 if is_free else self._prompt_tokens + call.output_tokens
        self._rates.spend(call.tenant, num_used - self._paid_tokens)


def _count(given: Any, default: int) -> int:
    """vLLM has yet to check the body, and takes "2" and 2.0 for 2."""
    try:
        return max(int(float(given)), 1)
    except (TypeError, ValueError, OverflowError):
        return default
