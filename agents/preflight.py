"""Checks the templates and the policy against the tools that the servers really offer."""

import asyncio
import difflib
from collections.abc import Collection, Iterator, Mapping
from contextlib import AsyncExitStack
from typing import Literal, NamedTuple

from memplane.agents import policy_check
from memplane.agents.authority.forms import mentions, steps_of
from memplane.agents.config import WorkflowsConfig
from memplane.agents.flat_schema import NOTHING, as_json_schema, flattened
from memplane.agents.schemas import Schema
from memplane.agents.template import RuleConfig, TemplateConfig
from memplane.agents.tools.pins import Tool, ToolPins
from memplane.agents.tools.server import ToolUnavailable
from memplane.agents.tools.toolbox import ACCEPT_IT, tool_servers
from memplane.agents.validation import tool_violation
from memplane.storage.database import DatabaseAway, DatabaseError, open_database

_UNCHECKED = "Its calls fail until it answers. Then run `memplane doctor`, since their rules could not be checked."
_NARROWING = ("parameter", "from", "const", "enum", "pattern", "format", "decimal", "under", "hosts", "links", "origin")


class Finding(NamedTuple):
    level: Literal["error", "problem", "note"]
    """An error stops the cluster from starting. A problem gets calls denied. A note may be as intended."""
    message: str


async def examine(
    config: WorkflowsConfig, tenants: Collection[str], *, repin: bool = False, may_be_away: bool = False
) -> list[Finding]:
    """Starts each tool server, and pins the tools that the templates use and that have no pin yet.

    With `may_be_away`, a database or a tool server that does not answer is only a problem, and the rest is checked.
    """
    async with AsyncExitStack() as stack:
        findings = []
        pins = None
        try:
            engine = open_database(config.database_target)
            stack.callback(engine.dispose)
            pins = ToolPins(engine)
        except DatabaseError as error:
            if not (may_be_away and isinstance(error, DatabaseAway)):
                return [Finding("error", str(error))]
            findings.append(Finding("problem", str(error)))
        tools, away = await _list_tools(config)
        if away and not may_be_away:
            return [Finding("error", reason) for reason in away.values()]
        findings += [Finding("problem", f"{reason} {_UNCHECKED}") for reason in away.values()]
        errors = [*_mismatches(config, tools, away), *policy_check.misspellings(config, tools, tenants, away)]
        errors += policy_check.mixed_units(config)
        return [
            *findings,
            *(Finding("error", error) for error in errors),
            *(_check_pins(config, tools, pins, repin) if pins else ()),
            *(Finding("problem", doubt) for doubt in policy_check.doubts(config, tools)),
            *_doubts_of_rules(config, tools),
        ]


async def _list_tools(config: WorkflowsConfig) -> tuple[dict[str, Tool], dict[str, str]]:
    """And, for each server that does not answer, why."""
    servers = tool_servers(config)
    try:
        listings = await asyncio.gather(*(server.tools() for server in servers.values()), return_exceptions=True)
    finally:
        await asyncio.gather(*(server.close() for server in servers.values()))
    tools = {}
    away = {}
    for server, listing in zip(servers, listings, strict=True):
        if isinstance(listing, ToolUnavailable):
            away[server] = f"{listing} {listing.detail}"
        elif isinstance(listing, BaseException):
            raise listing
        else:
            tools.update({f"{server}.{name}": tool for name, tool in listing.items()})
    return tools, away


def _rules(config: WorkflowsConfig) -> Iterator[tuple[str, TemplateConfig, RuleConfig]]:
    for name, template in config.templates.items():
        for rule in template.allow:
            yield f"The template '{name}', in its rule for {rule.tool},", template, rule


def _mismatches(config: WorkflowsConfig, tools: Mapping[str, Tool], away: Collection[str]) -> Iterator[str]:
    def unknown(where: str, tool: str) -> str:
        near = difflib.get_close_matches(tool, tools, n=1, cutoff=0)
        return f"{where} names {tool}, which no server offers. " + (
            f"Did you mean {near[0]}?" if near else "Remove it."
        )

    for server, settings in config.tools.items():
        if server in away:
            continue
        for key, names in (("read_only", settings.read_only), ("idempotency_keys", settings.idempotency_keys)):
            for tool in (f"{server}.{name}" for name in names):
                if tool not in tools:
                    yield unknown(f"tools.{server}.{key}", tool)
        for name, argument in settings.idempotency_keys.items():
            if (found := tools.get(f"{server}.{name}")) and argument not in found.arguments:
                yield f"tools.{server}.idempotency_keys names '{argument}', which {name} does not take. Correct it."
    for where, _, rule in _rules(config):
        if rule.tool.partition(".")[0] in away:
            continue
        if rule.tool not in tools:
            yield unknown(where.partition(",")[0], rule.tool)
            continue
        known = tools[rule.tool].arguments
        for argument in rule.arguments:
            if argument not in known and not _takes_other_keys(tools[rule.tool].flat_schema):
                yield f"{where} lists '{argument}', which the tool does not take. It takes {list(known)}."
        for argument in tools[rule.tool].required:
            if argument not in rule.arguments and argument != config.idempotency_argument(rule.tool):
                yield f"{where} leaves out '{argument}', which the tool requires. Add it under `arguments`."


def _check_pins(config: WorkflowsConfig, tools: Mapping[str, Tool], pins: ToolPins, repin: bool) -> Iterator[Finding]:
    for name in sorted({rule.tool for _, _, rule in _rules(config)} & tools.keys()):
        if (pinned := pins.pin(name, tools[name])) == tools[name]:
            continue
        if repin:
            pins.pin(name, tools[name], replace=True)
            yield Finding("note", f"{name} had changed, and is pinned anew.")
        elif pinned.schema != tools[name].schema:
            yield Finding("error", f"The schema of {name} is not the one that was pinned. {ACCEPT_IT}")
        else:
            yield Finding("note", f"The description of {name} has changed, and agents see the pinned one. {ACCEPT_IT}")


def _doubts_of_rules(config: WorkflowsConfig, tools: Mapping[str, Tool]) -> Iterator[Finding]:
    for where, template, rule in (each for each in _rules(config) if each[2].tool in tools):
        if problem := tools[rule.tool].why_unusable:
            yield Finding("problem", f"{where} names a tool that cannot be called: {problem}. Remove the rule.")
            continue
        for name, source in rule.mentions("from"):
            if source["tool"] in tools and (stray := _stray_step(source["path"], tools[source["tool"]].output)):
                yield Finding(
                    "problem", f"{where} takes '{name}' from {source['path']}, but {stray}. Correct the path."
                )
        for name, form in rule.arguments.items():
            declared = tools[rule.tool].arguments.get(name, {})
            given = template.parameters[form["parameter"]] | form if "parameter" in form else form
            if misfit := _misfit(given, declared):
                yield Finding("problem", f"{where} gives '{name}' {misfit}. Correct its form.")
            for root in (root for root in mentions(form, "under") if not (config.folder / root).exists()):
                yield Finding("note", f"{where} keeps '{name}' under {root}, which does not exist here.")
            is_text = (declared | form).get("type") == "string" and not declared.keys() & {"const", "enum"}
            if is_text and not rule.approval and not any(True for key in _NARROWING for _ in mentions(form, key)):
                advice = "A fooled model can send anything in it. Consider `links`, `origin` or `approval`."
                yield Finding("note", f"{where} leaves '{name}' as free text. {advice}")


def _misfit(form: Schema, declared: Schema) -> str | None:
    for value in [form["const"]] if "const" in form else form.get("enum", ()):
        if problem := tool_violation(as_json_schema(declared), value):
            return f"a value that the tool refuses: {problem}"
    ours, theirs = ("number" if each.get("type") == "integer" else each.get("type") for each in (form, declared))
    if isinstance(ours, str) and isinstance(theirs, str) and ours != theirs:
        return f"the type {form['type']}, where the tool takes {declared['type']}"
    return None


def _stray_step(path: str, output: Schema) -> str | None:
    """Where the path leaves the result's schema, as far as that is plain."""
    part = flattened(output)
    for step in steps_of(path):
        fields = part.get("properties", {})
        if fields and step not in fields and not _takes_other_keys(part):
            return f"the result has only {list(fields)} in place of '{step}'"
        part = part.get("items", {}) if step == "*" else fields.get(step, {})
    return None


def _takes_other_keys(schema: Schema) -> bool:
    """Only if it says so. Most that say nothing would ignore them."""
    return schema.get("additionalProperties", NOTHING) != NOTHING
