"""A workflow's authority: the operator's template, filled with the caller's parameters."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from memplane.agents.config import RuleConfig, Source, TemplateConfig
from memplane.agents.schemas import Schema, violation
from memplane.agents.workflow import Call, Refusal, digest_of

Results = Callable[[str], list[Any]]
"""What a tool has returned so far in this workflow."""


def fill_parameters(template: TemplateConfig, given: Mapping[str, Any]) -> dict[str, Any]:
    """The caller's parameters with defaults added, or a Refusal."""
    if unknown := sorted(given.keys() - template.parameters.keys()):
        raise Refusal(400, f"The template has no parameter '{unknown[0]}'. It takes {list(template.parameters)}.")
    filled = {}
    for name, schema in template.parameters.items():
        if name not in given and "default" not in schema:
            raise Refusal(400, f"The parameter '{name}' is missing. Give it under `parameters`.")
        filled[name] = given.get(name, schema.get("default"))
        if problem := violation(schema, filled[name]):
            raise Refusal(400, f"The parameter '{name}' does not fit the template: {problem}. Correct it.")
    return filled


class Scope:
    def __init__(self, template: TemplateConfig, parameters: Mapping[str, Any]) -> None:
        self.rules: dict[str, RuleConfig] = {}
        for rule in template.allow:
            pinned = {
                name: {"const": parameters[form["parameter"]]} if "parameter" in form else form
                for name, form in rule.arguments.items()
            }
            self.rules[rule.tool] = rule.model_copy(update={"arguments": pinned})

    @property
    def digest(self) -> str:
        # Without defaults, so that a release that adds a field does not strand open workflows.
        return digest_of([rule.model_dump(mode="json", exclude_defaults=True) for rule in self.rules.values()])

    def argument_schemas(self, tool: str, results: Results) -> dict[str, Schema]:
        """What each of the tool's arguments may be at this point of the workflow."""
        return {
            name: {"enum": _found(Source(**form["from"]), results)} if "from" in form else form
            for name, form in self.rules[tool].arguments.items()
        }

    def objection(self, call: Call, results: Results) -> str | None:
        """Why the call is out of scope, or None. `max_calls` is left to the ledger, which counts as it claims."""
        if call.tool not in self.rules:
            return f"The template does not allow {call.tool}."
        schemas = self.argument_schemas(call.tool, results)
        if unlisted := sorted(call.arguments.keys() - schemas.keys()):
            return f"The template does not allow the argument '{unlisted[0]}' of {call.tool}."
        for name, schema in schemas.items():
            if name not in call.arguments:  # The tool would use its own default, which nobody has checked.
                return f"The template requires the argument '{name}' of {call.tool}."
            if problem := violation(schema, call.arguments[name]):
                return f"The argument '{name}' is outside the scope: {problem}."
        return None


def _found(source: Source, results: Results) -> list[Any]:
    values = list(map(_structured, results(source.tool)))
    for step in source.path.replace("[*]", ".*").split(".")[1:]:
        if step == "*":
            values = [item for value in values if isinstance(value, list) for item in value]
        else:
            values = [value[step] for value in values if isinstance(value, dict) and step in value]
    return [value for value in values if value is not None]


def _structured(result: Any) -> Any:
    """Many servers send their JSON as text."""
    try:
        return json.loads(result) if isinstance(result, str) and result.startswith(("{", "[")) else result
    except (ValueError, RecursionError):
        return result
