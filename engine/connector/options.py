"""The one message from a request's ingress to the connector. It imports neither vLLM nor torch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec

from memplane.engine.on_demand.steps import OnDemandParams
from memplane.engine.splice import Source, Stash

_FIELD = "memplane"


class ScopeStartTokens(NamedTuple):
    """The tokens with which a reply may open a scope: one of `whole`, or one of `heads` and then one of `tails`."""

    whole: Sequence[int]
    heads: Sequence[int]
    tails: Sequence[int]


class ConnectorOptions(msgspec.Struct, omit_defaults=True):
    tenant: str = ""
    use_cache: bool = True
    use_pool: bool = True
    """Without it, the engine has only its own cache."""
    keys: bytes = b""
    """Of the prompt's whole chunks, joined. Without them, the connector hashes the prompt itself."""
    holders: Sequence[str] = ()
    """Nodes that may hold more of the prompt than the replica's own."""
    quotes: dict[str, int] = {}
    """By tag: the token from which the prompt depends on that version of a capsule."""
    pooled_tokens: int | None = None
    """No KV beyond this many tokens goes into the pool."""
    is_pinned: bool = False
    """The pool must get a checkpoint at the prompt's last whole chunk, however much of it the engine has."""
    scratch_from: int | None = None
    """From this token on, nothing is pooled, and the engine's own blocks are evicted at the end."""
    openers: ScopeStartTokens | None = None
    """The same holds from the first of these in the reply."""
    sources: Sequence[Source] = ()
    stash: Stash | None = None
    on_demand: OnDemandParams | None = None
    """For on-demand attention."""
    reply: Sequence[int] = ()
    """The tokens that another replica has generated. The request goes on from there."""
    is_handed_over: bool = False
    """A prefill replica has just computed the prompt, so it is loaded however slow that is."""

    # The replica fills in the rest.
    prompt_id: str = ""
    """Names the request in its report, and to the shard."""
    adapter: str | None = None
    """The digest of its LoRA adapter."""
    media: Sequence[str] = ()
    """Digests of its images and sounds, in place of vLLM's."""
    tokens_per_s: float = 1.0
    """The replica's speed in prefill."""
    describe: bool = False
    """Report the cache's shape too."""

    def as_extra_args(self) -> dict[str, Any]:
        """For vLLM's SamplingParams."""
        return {"kv_transfer_params": {_FIELD: msgspec.msgpack.encode(self)}}


_decode = msgspec.msgpack.Decoder(ConnectorOptions).decode


def assign_options(request: Any, options: ConnectorOptions) -> None:
    """For an engine with no ingress, before any use of `options_of`. Nothing that the request carries is then read."""
    setattr(request, _FIELD, options)


def options_of(request: Any) -> ConnectorOptions:
    """Takes a Request of vLLM's scheduler. They are decoded once, and a change to them lasts."""
    options = vars(request).get(_FIELD)
    if options is None:
        packed = (request.kv_transfer_params or {}).get(_FIELD)
        options = _decode(packed) if isinstance(packed, bytes) else ConnectorOptions()
        setattr(request, _FIELD, options)
    return options
