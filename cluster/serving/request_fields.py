"""The fields of a model request: each works as in `vllm serve`, or is refused."""

import difflib
from collections.abc import Collection
from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError

from memplane.engine.on_demand.steps import Demand
from memplane.memory.capsule import Recall, Sources
from memplane.memory.sessions.schema import MAX_MESSAGES, Directive, Directives
from memplane.storage.records import Name
from memplane.wire.errors import ApiError

_CONTROL = "it would reach the engine's control channel"
_STORE = "no response is kept on the server; send the earlier turns in `input`"
_REFUSED = {
    "kv_transfer_params": _CONTROL,
    "ec_transfer_params": _CONTROL,
    "vllm_xargs": _CONTROL,
    "mm_payload": _CONTROL,
    "store": _STORE,
    "background": _STORE,
    "previous_response_id": _STORE,
    "use_beam_search": "beam search would cross the cluster once for every token of every beam",
}
# Clients send these as a matter of course, and by their own definition they never change an answer.
_HINTS = {
    "cache_control",
    "metadata",
    "prompt_cache_key",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
}


class Options(BaseModel, extra="forbid"):
    """The `memplane` field of a model request."""

    replica: str | None = None
    """Admin only: skip the router."""
    cache: Literal["on", "off"] = "on"
    capsules: Sources = []
    recall: Recall | None = None
    """Also the best matches for the last message."""
    subject: Name | None = None
    """The end user whom the request concerns. It may also stand at the body's top level."""
    session: Name | None = None
    """`messages` then holds only the new turn."""
    directives: Directives = []
    attention: Literal["full", "on_demand"] = "full"
    attention_threshold: float | None = Field(default=None, strict=True, allow_inf_nan=False)
    """A step whose score is above this runs in full. By default, the model's own."""

    @property
    def demand(self) -> Demand | None:
        return Demand(self.attention_threshold) if self.attention == "on_demand" else None


def take_options(body: dict[str, Any]) -> Options:
    try:
        given = body.pop("memplane", None)
        given, subject = {} if given is None else given, body.pop("subject", None)
        if subject is not None and isinstance(given, dict) and given.setdefault("subject", subject) != subject:
            raise ApiError(400, "`subject` and `memplane.subject` differ. Give one of them.", param="subject")
        options = Options.model_validate(given)
    except ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, ("memplane", *problem["loc"])))
        kind = Directive if problem["loc"][:1] == ("directives",) else Options
        raise ApiError(400, f"{where}: {problem['msg']}. It takes {list(kind.model_fields)}.", param=where) from None
    if options.attention_threshold is not None and not options.demand:
        message = '`attention_threshold` needs "attention": "on_demand". Add that, or leave it out.'
        raise ApiError(400, message, param="memplane.attention_threshold")
    return options


def check_fields(body: dict[str, Any], known: Collection[str]) -> None:
    """Refuse what would be unsafe or ignored, and drop what asks for nothing."""
    for field, value in list(body.items()):
        if field in _REFUSED and value:
            raise ApiError(400, f"`{field}` is refused, because {_REFUSED[field]}. Leave it out.", param=field)
        if field in ("messages", "input") and isinstance(value, list) and len(value) > MAX_MESSAGES:
            raise ApiError(413, f"A request takes at most {MAX_MESSAGES:,} messages. Join or drop some.", param=field)
        if field in known:
            continue
        if field not in _HINTS and field not in _REFUSED and value is not None:
            nearest = difflib.get_close_matches(field[:80], known, 1, 0)[0]
            message = f"`{field[:80]}` is not a field of this request. Leave it out; the nearest is `{nearest}`."
            raise ApiError(400, message, param=field[:80])
        del body[field]
