"""Reads Anthropic's and OpenAI's hints about prompt caching as pins."""

from typing import Any, NamedTuple

from memplane.memory.sessions.policies import INSTRUCTING_ROLES
from memplane.memory.sessions.schema import DEFAULT_TTL_S
from memplane.storage.records import digest_of

_TTLS_S = {"1h": 3600.0, "24h": 24 * 3600.0}


class ImpliedPin(NamedTuple):
    name: str
    """Each turn of a conversation has the same, and so takes the place of the last."""
    ttl_s: float


def find_implied_pin(tenant: str, session: str | None, body: dict[str, Any]) -> ImpliedPin | None:
    """A hint that makes no sense is passed over."""
    turns = _dicts(body.get("messages") or body.get("input"))
    parts = [body, *_dicts(body.get("system")), *_dicts(body.get("tools")), *turns]
    parts += [part for turn in turns for part in _dicts(turn.get("content"))]
    wishes = [hint.get("ttl") for part in parts if isinstance(hint := part.get("cache_control"), dict)]
    if body.get("prompt_cache_key") or body.get("prompt_cache_retention"):
        wishes.append(body.get("prompt_cache_retention"))
    if not wishes:
        return None
    first = next((turn.get("content") for turn in turns if turn.get("role") not in INSTRUCTING_ROLES), None)
    words = [part.get("text") for part in _dicts(first)] or [first]
    name = digest_of([tenant, session or repr([body.get("model"), body.get("prompt_cache_key"), words])])
    return ImpliedPin(name, max(_TTLS_S.get(str(wish), DEFAULT_TTL_S) for wish in wishes))


def _dicts(value: object) -> list[dict[str, Any]]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []
