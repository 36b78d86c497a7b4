"""A template: what the workflows submitted under it may do, with which models, and for how long."""

from collections.abc import Iterator
from decimal import Decimal
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, field_validator, model_validator
from pydantic_core import PydanticCustomError

from memplane.agents.authority.forms import check_form, mentions
from memplane.agents.schemas import Schema, check_schema
from memplane.agents.validation import violation
from memplane.memory.capsule import MAX_SOURCES, Id, Recall

MAX_LIFE_S = 30 * 24 * 3600
APPROVAL_TIMEOUT_S = 3600


def _refuse_empty(given: Any) -> Any:
    if given is None:
        raise PydanticCustomError("empty_guard", "It is empty. Give it a value, or leave the key out to go without it.")
    return given


NOT_EMPTY = BeforeValidator(_refuse_empty)  # For a guard, which a forgotten value must not lift.
Form = Annotated[Schema, AfterValidator(check_form)]
Amount = Annotated[Decimal, Field(ge=0, max_digits=27)]


class TotalConfig(BaseModel, extra="forbid", frozen=True):
    """A limit on the sum of one argument. That argument must be a `decimal` or have `type: integer`. Calls that await
    approval or were sent count towards the sum, even if the tool reported an error.
    """

    max: Amount
    """The most that the argument may sum to in one workflow."""
    per: Annotated[list[str] | None, NOT_EMPTY] = None
    """Sum instead over all of the tenant's calls of this tool that agree in these arguments, for all time, under any
    template with the same `per`. Constrain those arguments, or another spelling starts another sum.
    """


class ApprovalConfig(BaseModel, extra="forbid", frozen=True):
    """With neither `above_total` nor `unless`, every call waits for a person. Otherwise, a call waits if it meets
    either condition.
    """

    above_total: Annotated[dict[str, Amount], NOT_EMPTY] = {}
    """`{ARGUMENT: AMOUNT}`. A call waits if it takes the workflow's sum of that argument, or the sum under `per`, above
    the amount. So splitting a payment gains nothing.
    """
    unless: Annotated[dict[str, Form], NOT_EMPTY] = {}
    """`{ARGUMENT: FORM}`. A call waits if it breaks one of these narrower forms, or leaves out an argument whose form
    here is not `optional`.
    """
    timeout_s: int = Field(default=APPROVAL_TIMEOUT_S, ge=1, le=MAX_LIFE_S)
    """How many seconds a call waits for an answer before it is denied."""


class RuleConfig(BaseModel, extra="forbid", frozen=True):
    """Each entry allows one tool, and says what its arguments may be."""

    tool: str
    """The tool, as `SERVER.TOOL`."""
    arguments: dict[str, Form] = {}
    """A form for each argument. A call gives these arguments and no others. A form is a JSON Schema that may also hold
    the keywords in docs/topics/templates.md.
    """
    max_calls: Annotated[Annotated[int, Field(ge=1, strict=True)] | None, NOT_EMPTY] = None
    """How many calls one workflow may send. By default, there is no limit."""
    totals: Annotated[dict[str, TotalConfig], NOT_EMPTY] = {}
    """Limits on what an argument may sum to over several calls, by the argument's name."""
    approval: ApprovalConfig | None = None
    """`true` makes every call wait for a person's approval. A section says which calls wait, and for how long."""

    @field_validator("approval", mode="before")
    @classmethod
    def _from_switch(cls, given: Any) -> Any:
        _refuse_empty(given)
        return {} if given is True else None if given is False else given

    @model_validator(mode="after")
    def _check(self) -> Self:
        approval = self.approval or ApprovalConfig()
        grouped_by = [name for total in self.totals.values() for name in total.per or ()]
        for name in (*self.summed, *grouped_by, *approval.unless):
            if name not in self.arguments:
                raise ValueError(f"{self.tool} has no argument '{name}' here. It has {list(self.arguments)}.")
        for name in (*self.summed, *grouped_by):
            if self.arguments[name].get("optional"):
                raise ValueError(f"A total depends on '{name}' of {self.tool}, so it cannot be `optional`.")
        for name in self.summed:
            if "decimal" not in self.arguments[name] and self.arguments[name].get("type") != "integer":
                raise ValueError(f"'{name}' of {self.tool} is summed. Give it `decimal`, or `type: integer`.")
        return self

    @property
    def summed(self) -> list[str]:
        return list(self.totals | (self.approval.above_total if self.approval else {}))

    def mentions(self, keyword: str) -> Iterator[tuple[str, Any]]:
        """Each argument that has the keyword in a form, with the keyword's value."""
        forms = [*self.arguments.items(), *(self.approval.unless.items() if self.approval else ())]
        return ((name, value) for name, form in forms for value in mentions(form, keyword))


class RoleModels(BaseModel, extra="forbid", frozen=True):
    """Each is a model's alias or an endpoint's name. A role that you leave out uses the template's `model`."""

    supervisor: str | None = None
    """The model that plans the work."""
    researcher: str | None = None
    """The model that drafts each tool call."""
    observer: str | None = None
    """The model that looks for false claims of approval in what the tools return."""
    validator: str | None = None
    """The model that reviews each drafted call that has side effects."""
    executor: str | None = None
    """The model that reports the outcome."""


class Limits(BaseModel, extra="forbid", frozen=True):
    """The budget of one workflow."""

    rounds: int = Field(default=3, ge=1, le=100)
    """How many plans the Supervisor may make."""
    steps: int = Field(default=64, ge=1, le=1000)
    """How many model calls the workflow may make."""
    tokens: int = Field(default=1_000_000, ge=1)
    """No further model call begins once the workflow has used this many prompt and completion tokens."""
    answer_tokens: int = Field(default=512, ge=1)
    """The most tokens in one answer of a model."""
    time_s: int = Field(default=24 * 3600, ge=1, le=MAX_LIFE_S)
    """The most seconds from submission to the end, waits included. The workflow then fails."""


class TemplateConfig(BaseModel, extra="forbid", frozen=True):
    """A template says what the workflows that are submitted under it may do, with which models, and for how long. See
    docs/topics/templates.md.
    """

    description: str = ""
    """What the template is for. Callers see this at `GET /v1/templates`."""
    model: str | None = None
    """The alias of a model or the name of an endpoint, for every role. By default, the first of `models`."""
    roles: RoleModels = RoleModels()
    """Other models for single roles."""
    observer: bool = True
    """Whether the Observer reads what the tools return. `false` saves its model calls."""
    limits: Limits = Limits()
    """The most that one workflow may use."""
    parameters: dict[str, Annotated[Schema, AfterValidator(lambda schema: check_schema(schema))]] = {}
    """A JSON Schema for each value that the caller gives with the task. A parameter with a `default` is optional."""
    allow: list[RuleConfig] = []
    """One rule for each tool that may be called, reads included. Any other tool is denied."""
    capsules: list[Id] = Field(default=[], max_length=MAX_SOURCES)
    """The ids of capsules, which are entries of memory, that the agents always see."""
    recall: Recall | None = None
    """Also show the agents the capsules that best match the task, among the shared ones and those of the workflow's
    `subject`.
    """
    remember: bool | Literal["shared"] | None = None
    """Whether findings and a summary are written back to the memory of the workflow's `subject`. By default, they are
    if the template has `capsules` or `recall`. A workflow with no `subject` writes only under `shared`, and then for
    everyone.
    """

    @field_validator("capsules", mode="before")
    @classmethod
    def _empty_is_none(cls, given: Any) -> Any:
        return [] if given is None else given

    @model_validator(mode="after")
    def _check(self) -> Self:
        for name, schema in self.parameters.items():
            if "default" in schema and (problem := violation(schema, schema["default"])):
                raise ValueError(f"The default of '{name}' breaks its own schema: {problem}. Correct one of them.")
        tools = [rule.tool for rule in self.allow]
        for rule in self.allow:
            if tools.count(rule.tool) > 1:
                raise ValueError(f"{rule.tool} has more than one rule. Merge them.")
            for name, parameter in rule.mentions("parameter"):
                if parameter not in self.parameters:
                    raise ValueError(
                        f"The argument '{name}' of {rule.tool} names the unknown parameter '{parameter}'. "
                        f"Add it under `parameters`, which has {list(self.parameters)}."
                    )
            for name, source in rule.mentions("from"):
                if source["tool"] not in tools:
                    raise ValueError(
                        f"The argument '{name}' of {rule.tool} comes from {source['tool']}, "
                        "which this template does not allow. Add a rule for it."
                    )
        return self

    @property
    def models(self) -> list[str]:
        return [model for model in (self.model, *dict(self.roles).values()) if model is not None]

    @property
    def reads_memory(self) -> bool:
        return bool(self.capsules or self.recall)

    def writes_memory(self, subject: str | None) -> bool:
        if not subject:
            return self.remember == "shared"
        return self.reads_memory if self.remember is None else bool(self.remember)
