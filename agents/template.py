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
    max: Amount
    per: Annotated[list[str] | None, NOT_EMPTY] = None
    """The sum runs over the tenant's calls, in any workflow, that agree in these arguments."""


class ApprovalConfig(BaseModel, extra="forbid", frozen=True):
    """With no condition, every call needs approval. Otherwise, those that meet either."""

    above_total: Annotated[dict[str, Amount], NOT_EMPTY] = {}
    unless: Annotated[dict[str, Form], NOT_EMPTY] = {}
    """Narrower forms. A call that breaks one needs approval."""
    timeout_s: int = Field(default=APPROVAL_TIMEOUT_S, ge=1, le=MAX_LIFE_S)


class RuleConfig(BaseModel, extra="forbid", frozen=True):
    tool: str = Field(description="SERVER.TOOL")
    arguments: dict[str, Form] = {}
    """A call gives these and no others."""
    max_calls: Annotated[Annotated[int, Field(ge=1, strict=True)] | None, NOT_EMPTY] = None
    totals: Annotated[dict[str, TotalConfig], NOT_EMPTY] = {}
    approval: ApprovalConfig | None = None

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
    supervisor: str | None = None
    researcher: str | None = None
    observer: str | None = None
    validator: str | None = None
    executor: str | None = None


class Limits(BaseModel, extra="forbid", frozen=True):
    rounds: int = Field(default=3, ge=1, le=100)
    steps: int = Field(default=64, ge=1, le=1000)
    tokens: int = Field(default=1_000_000, ge=1)
    answer_tokens: int = Field(default=512, ge=1)
    time_s: int = Field(default=24 * 3600, ge=1, le=MAX_LIFE_S)


class TemplateConfig(BaseModel, extra="forbid", frozen=True):
    description: str = ""
    """For callers."""
    model: str | None = None
    roles: RoleModels = RoleModels()
    observer: bool = True
    limits: Limits = Limits()
    parameters: dict[str, Annotated[Schema, AfterValidator(lambda schema: check_schema(schema))]] = {}
    allow: list[RuleConfig] = []
    capsules: list[Id] = Field(default=[], max_length=MAX_SOURCES)
    """Always in the agents' context."""
    recall: Recall | None = None
    """So are the best matches for the task."""
    remember: bool | Literal["shared"] | None = None
    """Whether findings and a summary are written back. By default, if it reads memory.

    They are the subject's. Without one, only "shared" writes them.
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
