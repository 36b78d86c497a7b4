"""What an ingress and a replica know of a prompt and of each other. It imports neither vLLM nor torch."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Self

import msgspec

from memplane.engine.connector.options import ConnectorOptions
from memplane.engine.protocols.key_cache import KeyCache
from memplane.engine.protocols.shortcut import TextShortcut
from memplane.engine.reuse import CacheShape
from memplane.kvpool.index.keys import Key, Media

PROMPT_ID_CHARS = 32  # It names one prompt on one replica. The id of each of its sequences ends with it.
_KEYS = KeyCache()


@dataclass
class Generation:
    """The arguments of vLLM's `EngineClient.generate`, with the prompt tokenised and salted."""

    prompt: dict[str, Any]
    sampling_params: Any
    arguments: dict[str, Any] = field(default_factory=dict)
    """The rest, by keyword."""
    options: ConnectorOptions = field(default_factory=ConnectorOptions)
    shortcut: TextShortcut | None = None

    @property
    def tokens(self) -> Sequence[int]:
        return self.prompt.get("prompt_token_ids") or ()

    @property
    def adapter(self) -> str | None:
        request = self.arguments.get("lora_request")
        return request.lora_name if request else None

    @property
    def media(self) -> list[Media]:
        return [
            Media(digest, place.offset, place.length)
            for kind, places in self.prompt.get("mm_placeholders", {}).items()
            for digest, place in zip(self.prompt["mm_hashes"][kind], places, strict=True)
        ]

    def with_options(self, **changes: Any) -> Self:
        return replace(self, options=msgspec.structs.replace(self.options, **changes))

    def chunk_keys(self, info: "ReplicaInfo") -> list[Key]:
        root = bytes.fromhex(info.cache.root)
        adapter = info.adapters.get(self.adapter or "")
        salt = self.prompt["cache_salt"]
        size = info.cache.chunk_tokens
        lookahead = info.cache.lookahead
        tokens = self.tokens if self.options.use_cache else ()
        with suppress(OverflowError):  # No model has such a token, and the replica will say so.
            return _KEYS.keys(tokens, root, size, salt=salt, adapter=adapter, media=self.media, lookahead=lookahead)
        return []


@dataclass
class ReplicaInfo:
    """What a router must know of a replica, and that never changes."""

    node: str
    cache: CacheShape
    adapters: Mapping[str, str]
    """Digests, by name."""
    max_num_seqs: int
    """How many requests it runs at once."""
    step_s: float
    """The time to the first token when there is nothing to prefill."""
    max_tokens: int | None = None
    """Of one request. On a GPU, the engine may have fitted that to its memory."""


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
    purged_through: int = 0
    """The last purge that its engine has taken."""
