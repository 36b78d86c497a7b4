"""Checks the configuration against the tools that the servers really offer."""

import asyncio
import difflib
import itertools
import json
from collections.abc import Collection, Iterator, Mapping

import cedarpy

from memplane.agents.config import WorkflowsConfig
from memplane.agents.tools import Tool, Toolbox, ToolUnavailable


async def first_problem(config: WorkflowsConfig, toolbox: Toolbox, tenants: Collection[str]) -> str | None:
    listings = await asyncio.gather(*(server.tools() for server in toolbox.servers.values()), return_exceptions=True)
    tools: dict[str, Tool] = {}
    for server, listing in zip(toolbox.servers, listings, strict=True):
        if isinstance(listing, ToolUnavailable):
            return f"{listing} {listing.detail}"
        if isinstance(listing, BaseException):
            raise listing
        tools |= {f"{server}.{name}": tool for name, tool in listing.items()}
    return next(itertools.chain(_problems(config, tools), _misspellings(config, tools, tenants)), None)


def _problems(config: WorkflowsConfig, tools: Mapping[str, Tool]) -> Iterator[str]:
    def unknown(where: str, tool: str) -> str:
        near = difflib.get_close_matches(tool, tools, n=1, cutoff=0)
        return f"{where} names {tool}, which no server offers. " + (
            f"Did you mean {near[0]}?" if near else "Remove it."
        )

    for server, settings in config.tools.items():
        for name in settings.read_only:
            if f"{server}.{name}" not in tools:
                yield unknown(f"tools.{server}.read_only", f"{server}.{name}")
    for name, template in config.templates.items():
        for rule in template.allow:
            if rule.tool not in tools:
                yield unknown(f"The template '{name}'", rule.tool)
                continue
            schema, where = tools[rule.tool].schema, f"The template '{name}', in its rule for {rule.tool},"
            known = schema.get("properties", {})
            for argument in rule.arguments:
                if argument not in known and not schema.get("additionalProperties"):
                    yield f"{where} lists '{argument}', which the tool does not take. It takes {list(known)}."
            for argument in schema.get("required", []):
                if argument not in rule.arguments:
                    yield f"{where} leaves out '{argument}', which the tool requires. Add it under `arguments`."


def _misspellings(config: WorkflowsConfig, tools: Collection[str], tenants: Collection[str]) -> Iterator[str]:
    """A `forbid` of a misspelt name forbids nothing. A name like no other may be meant for another cluster."""
    known = {"Action": tools, "Template": config.templates, "Tenant": tenants}
    objects: list[dict[str, str]] = []
    json.loads(cedarpy.policies_to_json_str(config.policy_text), object_hook=objects.append)
    for kind, name in ((found.get("type"), found["id"]) for found in objects if isinstance(found.get("id"), str)):
        if kind in known and name not in known[kind]:
            on_known_server = kind == "Action" and name.partition(".")[0] in config.tools
            near = [each for each in known[kind] if name.lower() in (each.lower(), each.partition(".")[2])]
            if near := near or difflib.get_close_matches(name, known[kind], 1, 0 if on_known_server else 0.8):
                yield f'The policy names {kind}::"{name}", which does not exist. Did you mean {near[0]}?'
