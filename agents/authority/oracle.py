"""The second opinion on every call. It trusts the operator's rules and the stored submission, never a token."""

from functools import lru_cache, partial
from typing import Any, Protocol

import cedarpy

from memplane.agents.authority.forms import CheckContext
from memplane.agents.authority.guards import as_decimal
from memplane.agents.authority.scope import Denial, Grant, Scope, rebuild_scope
from memplane.agents.config import WorkflowsConfig
from memplane.agents.ledger.reader import Authority, LedgerReader
from memplane.agents.template import RuleConfig
from memplane.agents.workflow import Call, Owner

REMEMBERED_SCOPES = 256
# Cedar reads an object with one of these keys as an entity or a function call.
_CEDAR_ESCAPES = frozenset({"__entity", "__extn", "__expr"})


class PolicyOracle(Protocol):
    """An Oracle, wherever it runs."""

    async def __call__(self, owner: Owner, signed_scope: str, call: Call, untrusted: bool) -> Grant: ...


class Oracle:
    def __init__(self, config: WorkflowsConfig, reader: LedgerReader) -> None:
        self._config = config
        self._reader = reader
        self._folder = config.folder
        self._policies = cedarpy.PolicySet.from_str(config.policy_text)
        self._submission = lru_cache(REMEMBERED_SCOPES)(self._rebuild)

    def judge(self, owner: Owner, signed_scope: str, call: Call, untrusted: bool) -> Grant:
        """Grant the call, or raise Denial."""
        stored, scope = self._submission(owner)
        scope.check_digest(signed_scope)
        facts = CheckContext(
            stored.task, stored.parameters, self._folder, partial(self._reader.results, owner), untrusted
        )
        grant = scope.grant(owner, call, facts)
        self._ask_cedar(owner.tenant, stored.template, scope.rules[call.tool], call)
        return grant

    def _rebuild(self, owner: Owner) -> tuple[Authority, Scope]:
        stored = self._reader.authority(owner)
        return stored, rebuild_scope(self._config.templates.get(stored.template), stored.parameters)

    def _ask_cedar(self, tenant: str, template: str, rule: RuleConfig, call: Call) -> None:
        if len(self._policies) == 0:
            raise Denial("There is no policy, so nothing is permitted. Point `policy` at a file with a `permit`.")
        arguments = dict(call.arguments)
        for name, form in rule.arguments.items():
            if "decimal" in form and (amount := as_decimal(arguments.get(name))) is not None:
                arguments[name] = int(amount.scaleb(form["decimal"]))
        request = {
            "principal": {"type": "Tenant", "id": tenant},
            "action": {"type": "Action", "id": call.tool},
            "resource": {"type": "Template", "id": template},
            "context": {"arguments": _for_cedar(arguments)},
        }
        answer = cedarpy.is_authorized(request, self._policies, [])
        diagnostics = answer.diagnostics
        if diagnostics.errors:  # Cedar skips a `forbid` that errors, and may then answer Allow.
            error = f"The policy could not be evaluated: {diagnostics.errors[0][:300]}."
            if huge := [name for name, value in arguments.items() if _holds_huge_number(value)]:
                error = f"The argument '{huge[0]}' holds a number beyond Cedar's 64 bits. {error}"
            raise Denial(error)
        if not answer.allowed:
            rules = sorted(diagnostics.id_annotations_by_reason.get(rule) or rule for rule in diagnostics.reasons)
            raise Denial(f"The policy forbids it: {', '.join(rules)}." if rules else "No policy permits it.")


def _for_cedar(value: Any) -> Any:
    """The value as plain Cedar data. Null is left out, and a number that is no 64-bit integer is text."""
    if isinstance(value, dict):
        if escapes := _CEDAR_ESCAPES.intersection(value):
            raise Denial(f"An argument has the key '{min(escapes)}', which Cedar reserves.")
        return {key: _for_cedar(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_for_cedar(item) for item in value if item is not None]
    if isinstance(value, float) and not value.is_integer():
        return repr(value)
    if _holds_huge_number(value):
        return f"{as_decimal(value):f}"
    return int(value) if isinstance(value, float) else value


def _holds_huge_number(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_holds_huge_number, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int | float) and not -(2**63) <= value < 2**63
