"""Checks the Cedar policy against the tools' schemas, with Cedar's own validator."""

import difflib
import json
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import cedarpy

from memplane.agents.config import WorkflowsConfig
from memplane.agents.schemas import Schema
from memplane.agents.template import RuleConfig
from memplane.agents.tools.pins import Tool

Policy = dict[str, Any]
_CEDAR_TYPES = {"string": "String", "boolean": "Boolean", "integer": "Long", "number": "Long"}


def misspellings(
    config: WorkflowsConfig, tools: Collection[str], tenants: Collection[str], away: Collection[str]
) -> Iterator[str]:
    """A `forbid` of a misspelt name forbids nothing. A name like no other may be meant for another cluster."""
    known = {"Action": tools, "Template": config.templates, "Tenant": tenants}
    for kind, name in _entities(config.policy_text):
        if kind == "Action" and name.partition(".")[0] in away:  # That server has not said what it offers.
            continue
        if kind in known and name not in known[kind]:
            on_known_server = kind == "Action" and name.partition(".")[0] in config.tools
            near = [each for each in known[kind] if name.lower() in (each.lower(), each.partition(".")[2])]
            if near := near or difflib.get_close_matches(name, known[kind], 1, 0 if on_known_server else 0.8):
                yield f'The policy names {kind}::"{name}", which does not exist. Did you mean {near[0]}?'


def named_tools(config: WorkflowsConfig, server: str) -> set[str]:
    """Those of that server which the policy names, without the server's name."""
    actions = (name.partition(".") for kind, name in _entities(config.policy_text) if kind == "Action")
    return {tool for named_server, _, tool in actions if named_server == server}


def mixed_units(config: WorkflowsConfig) -> Iterator[str]:
    """Cedar gets a `decimal` in minor units, so the arguments that one of its rules reads must have the same places."""
    for name, policy in _policies(config).items():
        read = {part["attr"] for part in _objects(json.dumps(policy)) if "attr" in part and "left" in part}
        first: dict[str, tuple[int, str]] = {}
        for template, settings in config.templates.items():
            for rule in (rule for rule in settings.allow if _applies(policy, rule.tool, template)):
                where = f"{rule.tool} under '{template}'"
                for argument in sorted(read & rule.arguments.keys()):
                    places = rule.arguments[argument].get("decimal", 0)
                    if (other := first.setdefault(argument, (places, where)))[0] != places:
                        yield (
                            f"The policy's rule '{name}' reads '{argument}' with {other[0]} decimal places in "
                            f"{other[1]}, and with {places} in {where}. Give both the same `decimal`, or a rule each."
                        )


def doubts(config: WorkflowsConfig, tools: Mapping[str, Tool]) -> Iterator[str]:
    """Where the policy would deny a call that a template allows, for want of a `permit` or by an error."""
    policies = _policies(config)
    named = {name for kind, name in _entities(config.policy_text) if kind == "Action"}
    for template, settings in config.templates.items():
        for rule in (rule for rule in settings.allow if rule.tool in tools):
            where = f"{rule.tool} under the template '{template}'"
            applying = {name: policy for name, policy in policies.items() if _applies(policy, rule.tool, template)}
            if not any(policy["effect"] == "permit" for policy in applying.values()):
                yield f"No `permit` covers {where}, so every such call is denied. Add one to the policy."
            schema = _cedar_schema(rule, tools[rule.tool], named)
            for name, policy in applying.items():
                if error := _type_error(policy, schema):
                    yield f"The policy's rule '{name}' can fail on {where}, which denies the call: {error}. Correct it."


def _policies(config: WorkflowsConfig) -> dict[str, Policy]:
    """By their `@id`, where no other has it."""
    policies: dict[str, Policy] = {}
    for name, policy in json.loads(cedarpy.policies_to_json_str(config.policy_text))["staticPolicies"].items():
        given = policy.get("annotations", {}).get("id")
        policies[given if given and given not in policies else name] = policy
    return policies


def _objects(text: str) -> list[dict[str, Any]]:
    objects: list[dict[str, Any]] = []
    json.loads(text, object_hook=objects.append)
    return objects


def _entities(policy_text: str) -> list[tuple[str | None, str]]:
    objects = _objects(cedarpy.policies_to_json_str(policy_text))
    return [(found.get("type"), found["id"]) for found in objects if isinstance(found.get("id"), str)]


def _applies(policy: Policy, tool: str, template: str) -> bool:
    return _covers(policy["action"], tool) and _covers(policy["resource"], template)


def _covers(scope: dict[str, Any], name: str) -> bool:
    entities = [scope["entity"]] if "entity" in scope else scope.get("entities")
    return entities is None or any(entity["id"] == name for entity in entities)


def _type_error(policy: Policy, schema: dict[str, Any]) -> str | None:
    alone = {"staticPolicies": {"rule": policy}, "templates": {}, "templateLinks": []}
    result = cedarpy.validate_policies(cedarpy.policies_from_json_str(json.dumps(alone)), schema)
    return next((error.error.rpartition("`policy0`, ")[2] for error in result.errors), None)


def _cedar_schema(rule: RuleConfig, tool: Tool, other_actions: Collection[str]) -> dict[str, Any]:
    arguments = {
        name: (
            {"type": "Long"} if "decimal" in form else _cedar_type(_first_choice(tool.arguments.get(name, {})) | form)
        )
        | {"required": not form.get("optional", False)}
        for name, form in rule.arguments.items()
    }
    context = {"type": "Record", "attributes": {"arguments": {"type": "Record", "attributes": arguments}}}
    applies = {"principalTypes": ["Tenant"], "resourceTypes": ["Template"], "context": context}
    actions: dict[str, Any] = {name: {} for name in other_actions} | {rule.tool: {"appliesTo": applies}}
    return {"": {"entityTypes": {"Tenant": {}, "Template": {}}, "actions": actions}}


def _cedar_type(schema: Schema) -> dict[str, Any]:
    kind = schema.get("type")
    if kind == "array":
        return {"type": "Set", "element": _cedar_type(_first_choice(schema.get("items")))}
    if kind == "object":
        required = schema.get("required", ())
        attributes = {
            name: _cedar_type(_first_choice(part)) | {"required": name in required}
            for name, part in schema.get("properties", {}).items()
        }
        return {"type": "Record", "attributes": attributes}
    return {"type": _CEDAR_TYPES.get(str(kind), "String")}


def _first_choice(schema: Any) -> Schema:
    """Cedar has no unions, and most in a tool's schema only add null."""
    return next(iter(schema.get("anyOf", ())), schema) if isinstance(schema, dict) else {}
