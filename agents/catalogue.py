"""The templates as callers see them: what to give each, and what it can do."""

from typing import Literal

import cedarpy

from memplane.agents.cedar_text import entity
from memplane.agents.config import WorkflowsConfig
from memplane.agents.template import RuleConfig
from memplane.agents.workflow import Template, TemplateList, TemplateTool


def templates_for(config: WorkflowsConfig, tenant: str) -> TemplateList:
    """Without the tools that the policy denies the tenant whatever the arguments, or a template left with none."""
    policies = cedarpy.PolicySet.from_str(config.policy_text)
    listed = []
    for name, template in config.templates.items():
        tools = [
            TemplateTool(
                name=rule.tool,
                read_only=config.is_read_only(rule.tool),
                max_calls=rule.max_calls,
                approval=_approval(rule),
            )
            for rule in template.allow
            if _may_be_permitted(policies, tenant, rule.tool, name)
        ]
        if tools or not template.allow:
            parameters = {
                "type": "object",
                "properties": template.parameters,
                "required": [key for key, schema in template.parameters.items() if "default" not in schema],
                "additionalProperties": False,
            }
            listed.append(Template(name=name, description=template.description, parameters=parameters, tools=tools))
    return TemplateList(data=listed)


def _approval(rule: RuleConfig) -> Literal["always", "sometimes", "never"]:
    if rule.approval is None:
        return "never"
    return "sometimes" if rule.approval.unless or rule.approval.above_total else "always"


def _may_be_permitted(policies: cedarpy.PolicySet, tenant: str, tool: str, template: str) -> bool:
    parties = {"principal": ("Tenant", tenant), "action": ("Action", tool), "resource": ("Template", template)}
    request = {role: entity(kind, name) for role, (kind, name) in parties.items()}
    # Of an entity that it is not given, Cedar would leave every `in` undecided.
    known = [{"uid": {"type": kind, "id": name}, "attrs": {}, "parents": []} for kind, name in parties.values()]
    return cedarpy.is_authorized_partial(request, policies, known).decision != cedarpy.Decision.Deny
