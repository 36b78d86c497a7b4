"""A workflow's authority: the operator's template, filled with the caller's parameters."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from memplane.agents.authority.forms import CheckContext, form_violation, pin_parameters
from memplane.agents.authority.guards import MAX_DIGITS, as_decimal
from memplane.agents.schemas import Schema, imply_types
from memplane.agents.template import APPROVAL_TIMEOUT_S, RuleConfig, TemplateConfig
from memplane.agents.validation import violation
from memplane.agents.workflow import Call, Owner
from memplane.storage.records import canonical, digest_of
from memplane.wire.errors import ApiError


class Denial(Exception):
    """The call may not be sent. The message says why."""


@dataclass(frozen=True)
class BudgetCharge:
    """What a call adds to one running total."""

    budget: str
    argument: str
    amount: Decimal
    most: Decimal | None
    most_unapproved: Decimal | None


@dataclass(frozen=True)
class Grant:
    """The terms on which a call may be sent. They depend on other calls, so the ledger holds them as it claims."""

    max_calls: int | None = None
    charges: tuple[BudgetCharge, ...] = ()
    why_approval: str | None = None
    approval_timeout_s: int = APPROVAL_TIMEOUT_S


def fill_parameters(template: TemplateConfig, given: Mapping[str, Any]) -> dict[str, Any]:
    """The caller's parameters with defaults added, or a ApiError."""
    if unknown := sorted(given.keys() - template.parameters.keys()):
        raise ApiError(400, f"The template has no parameter '{unknown[0]}'. It takes {list(template.parameters)}.")
    filled = {}
    for name, schema in template.parameters.items():
        if name not in given and "default" not in schema:
            raise ApiError(400, f"The parameter '{name}' is missing. Give it under `parameters`.")
        filled[name] = given.get(name, schema.get("default"))
        if problem := violation(imply_types(copy.deepcopy(schema)), filled[name]):
            raise ApiError(400, f"The parameter '{name}' does not fit the template: {problem}. Correct it.")
    return filled


def rebuild_scope(template: TemplateConfig | None, parameters: Mapping[str, Any]) -> "Scope":
    """The scope that a stored submission has under today's rules. Raises Denial."""
    if template is None or template.parameters.keys() != parameters.keys():
        raise Denial("The template has changed since the workflow was submitted. Submit a new workflow.")
    return Scope(template, parameters)


class Scope:
    def __init__(self, template: TemplateConfig, parameters: Mapping[str, Any]) -> None:
        def pinned(forms: Mapping[str, Schema]) -> dict[str, Schema]:
            return {name: pin_parameters(form, parameters) for name, form in forms.items()}

        self.rules: dict[str, RuleConfig] = {}
        for rule in template.allow:
            approval = rule.approval and rule.approval.model_copy(update={"unless": pinned(rule.approval.unless)})
            self.rules[rule.tool] = rule.model_copy(update={"arguments": pinned(rule.arguments), "approval": approval})
        # Without defaults, so that a release that adds a field does not strand open workflows.
        self.digest = digest_of([rule.model_dump(mode="json", exclude_defaults=True) for rule in self.rules.values()])

    def check_digest(self, signed: str) -> None:
        if signed != self.digest:
            raise Denial("The token signs another scope than the template gives. Submit a new workflow.")

    def grant(self, owner: Owner, call: Call, facts: CheckContext) -> Grant:
        """Raises Denial if the call is out of scope."""
        if (rule := self.rules.get(call.tool)) is None:
            raise Denial(f"The template does not allow {call.tool}.")
        if unlisted := sorted(call.arguments.keys() - rule.arguments.keys()):
            raise Denial(f"The template does not allow the argument '{unlisted[0][:200]}' of {call.tool}.")
        if misfit := _misfit(rule.arguments, call, facts):
            raise Denial("The argument '{}' is outside the scope: {}.".format(*misfit))
        charges = tuple(charge for name in rule.summed for charge in _charges(owner, rule, call, name))
        if rule.approval is None:
            return Grant(rule.max_calls, charges)
        return Grant(rule.max_calls, charges, _why_approval(rule, call, facts), rule.approval.timeout_s)


def _misfit(forms: Mapping[str, Schema], call: Call, facts: CheckContext) -> tuple[str, str] | None:
    for name, form in forms.items():
        if name not in call.arguments:
            if not form.get("optional"):
                return name, "it is left out, and nobody has checked the tool's default"
        elif problem := form_violation(form, facts, call.arguments[name]):
            return name, problem
    return None


def _why_approval(rule: RuleConfig, call: Call, facts: CheckContext) -> str | None:
    assert rule.approval
    if not rule.approval.unless and not rule.approval.above_total:
        return f"Every call of {call.tool} needs approval."
    misfit = _misfit(rule.approval.unless, call, facts)
    return "The argument '{}' needs approval: {}.".format(*misfit) if misfit else None


def _charges(owner: Owner, rule: RuleConfig, call: Call, name: str) -> list[BudgetCharge]:
    """One to the workflow's own total and, with `per`, one to the total across workflows."""
    amount = as_decimal(call.arguments[name])
    total = rule.totals.get(name)
    if amount is None or amount < 0:
        raise Denial(f"The argument '{name}' is summed, so it cannot be negative.")
    if amount.adjusted() >= MAX_DIGITS:
        raise Denial(f"The argument '{name}' is summed, so it cannot have more than {MAX_DIGITS} digits.")
    unapproved = rule.approval.above_total.get(name) if rule.approval else None
    groups: list[Any] = [owner.workflow_id]
    if total and total.per is not None:
        groups.append({argument: _one_spelling(call.arguments[argument]) for argument in total.per})
    keys = [digest_of([owner.tenant, call.tool, name, group]) for group in groups]
    return [
        BudgetCharge(key, name, amount, total.max if total and key == keys[-1] else None, unapproved) for key in keys
    ]


def _one_spelling(value: Any) -> str:
    """7, 7.0 and "7" name one order."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, list | dict):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return canonical({str(key): _one_spelling(item) for key, item in items}).decode()
    return str(value)
