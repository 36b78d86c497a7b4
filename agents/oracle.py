"""The second opinion on every call. It trusts the operator's rules and the stored submission, never a token."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import cedarpy

from memplane.agents.config import WorkflowsConfig
from memplane.agents.ledger import Ledger
from memplane.agents.scope import Scope
from memplane.agents.tokens import Owner
from memplane.agents.workflow import Call

# Cedar reads an object with one of these keys as an entity or a function call.
_CEDAR_ESCAPES = frozenset({"__entity", "__extn", "__expr"})


class Denial(Exception):
    pass


@dataclass(frozen=True)
class Grant:
    max_calls: int | None
    """For the ledger to hold as it claims."""


class Oracle:
    def __init__(self, config: WorkflowsConfig, ledger: Ledger) -> None:
        self._templates = config.templates
        self._policies = cedarpy.PolicySet.from_str(config.policy_text)
        self._ledger = ledger

    def judge(self, owner: Owner, signed_scope: str, call: Call) -> Grant:
        """Grant the call, or raise Denial."""
        stored = self._ledger.authority(owner)
        template = self._templates.get(stored.template)
        if template is None or template.parameters.keys() != stored.parameters.keys():
            raise Denial("The template has changed since the workflow was submitted. Submit a new workflow.")
        scope = Scope(template, stored.parameters)
        if scope.digest != signed_scope:
            raise Denial("The token signs another scope than the template gives. Submit a new workflow.")
        if objection := scope.objection(call, partial(self._ledger.results, owner)):
            raise Denial(objection)
        self._ask_cedar(owner.tenant, stored.template, call)
        return Grant(scope.rules[call.tool].max_calls)

    def _ask_cedar(self, tenant: str, template: str, call: Call) -> None:
        if len(self._policies) == 0:
            raise Denial("There is no policy, so nothing is permitted. Point `policy` at a file with a `permit`.")
        request = {
            "principal": {"type": "Tenant", "id": tenant},
            "action": {"type": "Action", "id": call.tool},
            "resource": {"type": "Template", "id": template},
            "context": {"arguments": _for_cedar(call.arguments)},
        }
        answer = cedarpy.is_authorized(request, self._policies, [])
        diagnostics = answer.diagnostics
        if diagnostics.errors:  # Cedar skips a `forbid` that errors, and may then answer Allow.
            raise Denial(f"The policy could not be evaluated: {diagnostics.errors[0][:300]}.")
        if not answer.allowed:
            rules = sorted(diagnostics.id_annotations_by_reason.get(rule) or rule for rule in diagnostics.reasons)
            raise Denial(f"The policy forbids it: {', '.join(rules)}." if rules else "No policy permits it.")


def _for_cedar(value: Any) -> Any:
    """The value as plain Cedar data. Cedar has no null and no floats: null is left out and a fraction is text."""
    if isinstance(value, dict):
        if escapes := _CEDAR_ESCAPES.intersection(value):
            raise Denial(f"An argument has the key '{min(escapes)}', which Cedar reserves.")
        return {key: _for_cedar(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_for_cedar(item) for item in value if item is not None]
    if isinstance(value, float):
        return int(value) if value.is_integer() else repr(value)
    return value
