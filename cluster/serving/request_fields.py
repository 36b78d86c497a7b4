"""The fields of a model request: each works as in `vllm serve`, is refused, or is named as ignored."""

from collections.abc import Collection, Mapping
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, Field, ValidationError

from memplane.engine.on_demand.steps import OnDemandParams
from memplane.memory.capsule import Recall, Sources
from memplane.memory.sessions.schema import MAX_MESSAGES, Directive, Directives
from memplane.storage.records import Name
from memplane.wire.errors import ApiError

T = TypeVar("T")
_CONTROL = "it would reach the engine's control channel. Leave it out"
_GUIDED = "the answer would not follow it. Use `structured_outputs`"
_FUNCTIONS = "the model would not see it. Use `tools` and `tool_choice`"
_HOSTED = "no tool runs on this route. Let your client run it"
_STATE = "only /v1/responses continues from it. Send the request there, or name a session in `memplane`"
# Whatever else vLLM does not know is ignored, since clients add fields all the time.
_REFUSED = {
    **dict.fromkeys(["kv_transfer_params", "ec_transfer_params", "vllm_xargs", "mm_payload"], _CONTROL),
    **dict.fromkeys(["guided_json", "guided_regex", "guided_choice", "guided_grammar", "structural_tag"], _GUIDED),
    **dict.fromkeys(["functions", "function_call"], _FUNCTIONS),
    **dict.fromkeys(["web_search_options", "mcp_servers"], _HOSTED),
    **dict.fromkeys(["previous_response_id", "conversation"], _STATE),
    "output_format": "the answer would not follow it. Use `output_config.format`",
    "audio": "models here answer in text. Leave it out",
    "background": "a response is computed only while its client waits. Leave it out, or stream",
    "use_beam_search": "beam search would cross the cluster once for every token of every beam. Leave it out",
}
_PIN_HINTS = ("cache_control", "prompt_cache_key", "prompt_cache_retention")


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
    def on_demand(self) -> OnDemandParams | None:
        return OnDemandParams(self.attention_threshold) if self.attention == "on_demand" else None


def take_options(body: dict[str, Any]) -> Options:
    try:
        given = body.pop("memplane", None)
        given = {} if given is None else given
        subject = body.pop("subject", None)
        if subject is not None and isinstance(given, dict) and given.setdefault("subject", subject) != subject:
            raise ApiError(400, "`subject` and `memplane.subject` differ. Give one of them.", param="subject")
        options = Options.model_validate(given)
    except ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, ("memplane", *problem["loc"])))
        kind = Directive if problem["loc"][:1] == ("directives",) else Options
        raise ApiError(400, f"{where}: {problem['msg']}. It takes {list(kind.model_fields)}.", param=where) from None
    if options.attention_threshold is not None and not options.on_demand:
        message = '`attention_threshold` needs "attention": "on_demand". Add that, or leave it out.'
        raise ApiError(400, message, param="memplane.attention_threshold")
    return options


def check_fields(body: dict[str, Any], known: Collection[str]) -> list[str]:
    """Takes out the fields that vLLM does not know. Returns those of them that have no effect."""
    ignored = []
    for field, value in list(body.items()):
        if field in _REFUSED and (value or (field == "web_search_options" and value is not None)):
            raise ApiError(400, f"`{field}` is refused, because {_REFUSED[field]}.", param=field)
        if field in ("messages", "input") and isinstance(value, list) and len(value) > MAX_MESSAGES:
            raise ApiError(413, f"A request takes at most {MAX_MESSAGES:,} messages. Join or drop some.", param=field)
        if field not in known and body.pop(field) is not None and field not in _PIN_HINTS:
            ignored.append(field)
    return ignored


def find_model(models: Mapping[str, T], alias: object) -> T:
    if not isinstance(alias, str):
        raise ApiError(400, f"`model` must be text. Use one of {list(models)}.", param="model")
    if alias not in models:
        raise ApiError(404, f"The model {alias[:200]!r} is not served here. Use one of {list(models)}.", param="model")
    return models[alias]
