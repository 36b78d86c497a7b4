"""Workflows as callers submit and see them. The ingress imports this, so it needs pydantic alone."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, Field, model_validator

from memplane.memory.capsule import MAX_SOURCES, Ref
from memplane.storage.records import Name, canonical, digest_of

MAX_ACTIONS = 1000
MAX_BASES = 10_000
MAX_ARGUMENTS_BYTES = 256 * 1024
MAX_DEPTH = 32
MAX_LINE_CHARS = 4096
"""Of a line of a result that `from` takes as a value."""
_RESULT_VERSION = "memplane:result"

Status = Literal["queued", "running", "waiting", "succeeded", "failed", "cancelled"]
ActionStatus = Literal["pending", "awaiting_approval", "executed", "denied", "failed", "in_doubt"]
OpenStatus = Literal["awaiting_approval", "in_doubt"]
"""Of an action that needs a person."""
WorkflowOutcome = Status | OpenStatus | Literal["partial", "denied", "timed_out"]
Role = Literal["supervisor", "researcher", "observer", "validator", "executor"]
ENDED = ("succeeded", "failed", "cancelled")


@dataclass(frozen=True)
class Owner:
    """Whose authority an action runs under."""

    tenant: str
    workflow_id: str


@dataclass(frozen=True)
class Outcome:
    status: ActionStatus
    reason: str | None = None
    result: Any = None
    """As `stored_result` gives it."""


def stored_result(result: Any, text: str | None) -> Any:
    """The ledger keeps both in one column. A result alone is stored as it is."""
    if text is None and not (isinstance(result, dict) and _RESULT_VERSION in result):
        return result
    return {_RESULT_VERSION: 1, "result": result, "text": text}


def result_and_text(stored: Any) -> dict[str, Any]:
    if isinstance(stored, dict) and _RESULT_VERSION in stored:
        return {"result": stored["result"], "text": stored["text"]}
    return {"result": stored, "text": None}


def shortened(text: str, most_chars: int) -> str:
    left = len(text) - most_chars
    return f"{text[:most_chars]} [cut: {left} more characters]" if left > 0 else text


def attempt_prefix(attempt: int) -> str:
    """Of the places of the agents' steps and actions. After a correction they begin a new attempt."""
    return f"again{attempt}." if attempt else ""


def without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """An `object_pairs_hook`. Two readers might each believe another of the copies."""
    value: dict[str, Any] = {}
    for key, item in pairs:
        if key in value:
            raise ValueError(f"the key {key[:80]!r} is given twice")
        value[key] = item
    return value


def check_values(values: dict[str, Any]) -> dict[str, Any]:
    level: list[Any] = [values]
    for _ in range(MAX_DEPTH):
        nested = (part.values() if isinstance(part, dict) else part for part in level)
        level = [child for children in nested for child in children if isinstance(child, dict | list)]
    if level:
        raise ValueError(f"The values nest more than {MAX_DEPTH} deep. Flatten them.")
    try:
        size_bytes = len(canonical(values))
    except ValueError:
        raise ValueError("The values hold NaN, an infinity or broken Unicode. Send plain JSON.") from None
    if size_bytes > MAX_ARGUMENTS_BYTES:
        raise ValueError(f"The values take {size_bytes} bytes. Send at most {MAX_ARGUMENTS_BYTES}.")
    return values


Values = Annotated[dict[str, Any], AfterValidator(check_values)]


class Call(BaseModel, extra="forbid", frozen=True):
    tool: Name = Field(description="The tool, as `SERVER.TOOL`.")
    arguments: Values = Field(default={}, description="The tool's arguments: at most 256 KiB, and 32 levels deep.")
    based_on: list[Ref] = Field(
        default=[],
        max_length=MAX_SOURCES,
        description="Capsules, as `{id, version}`. The call is sent only while these versions hold.",
    )

    @property
    def digest(self) -> str:
        return digest_of({"tool": self.tool, "arguments": self.arguments})


class Submission(BaseModel, extra="forbid", frozen=True):
    template: Name = Field(description="The template that says what the workflow may do.")
    task: str = Field(default="", max_length=100_000, description="What the user asks for, in their own words.")
    parameters: Values = Field(default={}, description="The values of the template's parameters.")
    subject: Name | None = Field(default=None, description="The end user whom the workflow concerns.")
    actions: list[Call] | None = Field(
        default=None,
        max_length=MAX_ACTIONS,
        description="Your own calls, as `{tool, arguments}`. With these, no agent runs.",
    )
    open: bool = Field(
        default=False, strict=True, description="Wait for more of your own calls, until you close it. No agent runs."
    )

    @property
    def uses_agents(self) -> bool:
        return self.actions is None and not self.open

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.uses_agents and not self.task.strip():
            raise ValueError("There is nothing to do. Give a `task` for the agents, or `actions` of your own.")
        if sum(len(call.based_on) for call in self.actions or ()) > MAX_BASES:
            raise ValueError(f"The actions' `based_on` name more than {MAX_BASES} versions in all. Send fewer at once.")
        return self


class Action(BaseModel):
    id: str
    tool: str
    arguments: dict[str, Any]
    digest: str = Field(description="A hash of the call. To approve the call, send this back.")
    status: ActionStatus
    reason: str | None = Field(description="Why it waits, was denied or failed, or that its result was cut.")
    result: Any = Field(description="The tool's structured result, or else all its content as text.")
    text: str | None = Field(
        default=None, description="The content beside a structured result, unless it only repeats that."
    )
    decided_by: str | None = Field(
        description="A person's key, an agent's role, or `token`, `oracle`, `ledger`, `memory` or `timeout`."
    )
    approved_by: str | None = Field(description="The name of the key that approved it.")
    untrusted: bool = Field(description="Whoever wrote it may have read untrusted text.")
    expires_at: int | None = Field(description="While it awaits approval: when it will be denied.")
    based_on: list[Ref] = Field(default=[], description="The capsule versions that must still hold when it is sent.")
    proposed_by: str | None = Field(
        default=None, description="The key that sent the call. Null if the agents wrote it."
    )
    resolvable: bool = Field(default=False, description="It is in doubt, or it failed after it was sent.")

    @property
    def call(self) -> Call:
        return Call(tool=self.tool, arguments=self.arguments)


class WorkflowAction(Action):
    """An action, with what a person needs to know of its workflow."""

    workflow_id: str
    template: str
    task: str
    parameters: dict[str, Any]
    subject: str | None
    submitted_by: str | None = Field(description="The name of the key that submitted the workflow.")
    submitted_at: int
    may_decide: bool = Field(description="The key that asks has the role `approve`, and did not ask for the call.")


class ActionPage(BaseModel):
    data: list[WorkflowAction]
    has_more: bool
    total: int = Field(description="How many actions match, over all pages.")


class Usage(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    reused: dict[str, int] = Field({}, description="The cached tokens, by where the cluster found them.")


class Step(Usage):
    """One model call."""

    role: Role
    replica: str | None = Field(description="The replica that answered. Null for an outside endpoint.")
    context_tokens: int | None = Field(default=None, description="The length of its model's context.")
    output: str
    flag: str | None = Field(default=None, description="A claim of approval that the ledger does not bear out.")
    problem: str | None = Field(default=None, description="Why the output could not be used.")


class Approval(BaseModel, extra="forbid", frozen=True):
    digest: str = Field(max_length=256, description="The action's `digest`, as it was shown to the approver.")


class Rejection(BaseModel, extra="forbid", frozen=True):
    reason: str = Field(default="", max_length=2000, description="Why. The agents are told this.")


class Resolution(BaseModel, extra="forbid", frozen=True):
    outcome: Literal["executed", "failed"] = Field(description="What the tool's own records show.")


class Workflow(BaseModel):
    id: str
    template: str
    task: str
    parameters: dict[str, Any]
    subject: str | None
    created_at: int
    updated_at: int
    expires_at: int | None = Field(description="Until it has ended: when its time is up.")
    submitted_by: str | None = Field(description="The name of the key that submitted it.")
    status: Status = Field(description="How its run went. It can succeed although an action was denied.")
    outcome: WorkflowOutcome = Field(description="What it came to, given its actions.")
    outcome_reason: str | None = Field(description="Why it has that outcome, unless all went well.")
    result: str | None = Field(description="The agents' final report.")
    error: str | None = Field(description="Why it failed.")
    actions: list[Action]
    steps: list[Step]
    usage: Usage
    capsules: list[Ref] = Field(description="The capsule versions in its agents' prompts.")
    remembered: list[str] = Field(description="The capsules that hold its findings and its summary.")
    erased: bool = Field(description="Its subject was erased, so only ids and statuses remain.")


class WorkflowPage(BaseModel):
    data: list[Workflow]
    has_more: bool


class TemplateTool(BaseModel):
    name: str
    read_only: bool
    max_calls: int | None = Field(description="How many calls one workflow may send. Null for no limit.")
    approval: Literal["always", "sometimes", "never"] = Field(description="Whether its rule asks for a person.")


class Template(BaseModel):
    name: str
    description: str
    parameters: dict[str, Any] = Field(description="The JSON Schema of a submission's `parameters`.")
    tools: list[TemplateTool]


class TemplateList(BaseModel):
    data: list[Template]


class Event(BaseModel):
    number: int
    type: Literal["status", "step", "action"]
    data: dict[str, Any]


class EventPage(BaseModel):
    events: list[Event]
    ended: bool
    """No event will follow these."""
