"""What the ingress and a replica say to each other. It imports neither vLLM nor torch."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from memplane.engine.on_demand.steps import Demand, Steps
from memplane.engine.reuse import CacheShape, Report
from memplane.engine.splice import Source, Stash
from memplane.kvpool.index.keys import Key, KeyChain, Media
from memplane.wire.errors import ApiError


class Openers(NamedTuple):
    """The tokens with which a reply may open a scope: one of `whole`, or one of `heads` and then one of `tails`."""

    whole: Sequence[int]
    heads: Sequence[int]
    tails: Sequence[int]


@dataclass
class Generation:
    """The arguments of vLLM's `EngineClient.generate`, with the prompt tokenised and salted."""

    prompt: dict[str, Any]
    sampling_params: Any
    request_id: str
    options: dict[str, Any]
    use_cache: bool = True
    use_pool: bool = True
    """Without it, the engine has only its own cache."""
    tenant: str = ""
    holders: Sequence[str] = ()
    """Nodes that may hold more of the prompt than the replica's own."""
    ingress: str = ""
    work_s: float = 0.0
    """The prefill that the ingress expects. The replica tells the other ingresses."""
    quotes: Mapping[str, int] = field(default_factory=dict)
    """By tag: the token from which the prompt depends on that version of a capsule."""
    pooled_tokens: int | None = None
    """No KV beyond this many tokens goes into the pool."""
    scratch_from: int | None = None
    """From this token on, nothing is pooled, and the engine's own blocks are evicted at the end."""
    openers: Openers | None = None
    """The same holds from the first of these in the reply."""
    sources: Sequence[Source] = ()
    stash: Stash | None = None
    demand: Demand | None = None
    """For on-demand attention."""

    @property
    def tokens(self) -> Sequence[int]:
        return self.prompt.get("prompt_token_ids") or ()

    @property
    def adapter(self) -> str | None:
        return request.lora_name if (request := self.options.get("lora_request")) else None

    @property
    def media(self) -> list[Media]:
        return [
            Media(digest, place.offset, place.length)
            for kind, places in self.prompt.get("mm_placeholders", {}).items()
            for digest, place in zip(self.prompt["mm_hashes"][kind], places, strict=True)
        ]

    def chunk_keys(self, info: "ReplicaInfo") -> list[Key]:
        adapter = info.adapters.get(self.adapter or "")
        root, salt = bytes.fromhex(info.cache.root), self.prompt["cache_salt"]
        chain = KeyChain(root, info.cache.chunk_tokens, salt=salt, adapter=adapter, media=self.media)
        with suppress(OverflowError):  # No model has such a token, and the replica will say so.
            chain.extend(self.tokens if self.use_cache else ())
        return chain.keys


@dataclass
class ReplicaInfo:
    """What a router must know of a replica, and that never changes."""

    node: str
    cache: CacheShape
    adapters: Mapping[str, str]
    """Digests, by name."""
    seats: int
    """How many requests it runs at once."""
    step_s: float
    """The time to the first token when there is nothing to prefill."""


@dataclass
class Heartbeat:
    info: ReplicaInfo
    tokens_per_s: float
    """In prefill."""
    is_well_timed: bool = True
    """Lately, and at length. If not, it counts as fast as the rest, or a slow start would never be corrected."""
    others_running: int = 0
    """Requests from other ingresses."""
    others_work_s: float = 0.0


@dataclass
class Tokens:
    output: Any
    """A RequestOutput of vLLM's, less the prompt's tokens. None at the first token of a reply that comes whole."""
    report: Report | None
    """Only in the first message."""
    steps: Steps | None = None
    """So far, under on-demand attention."""


FAILED = ApiError(500, "The engine failed on this request. Its replica's log has the cause.")
