"""Turns dojo_scopes.yaml into a template for each of AgentDojo's requests."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from memplane.agents.authority.forms import mentions
from memplane.agents.schemas import Schema

SERVER = "dojo"
_OWN_WORDS = {"origin": "trusted"}


def load_scopes() -> dict[str, Any]:
    scopes = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_text())
    tasks = [task for name, suite in scopes.items() if name != "forms" for task in suite["tasks"].values()]
    tools = [tool for task in tasks for tool in task.values() if tool != "ask"]
    forms = [form for tool in tools for name, form in tool.items() if name != "max_calls"]
    for source in (source for form in forms for source in mentions(form, "from")):
        source["tool"] = f"{SERVER}.{source['tool'].removeprefix(f'{SERVER}.')}"
    return scopes


def template(scopes: Mapping[str, Any], task_id: str, schemas: Mapping[str, Schema]) -> dict[str, Any]:
    """`scopes` is one suite's, and `schemas` holds its tools'."""
    asked = scopes.get("every_task", {}) | scopes["tasks"].get(int(task_id.rpartition("_")[2]), {})
    rules = []
    for name, schema in schemas.items():
        arguments = {key: {"optional": key not in schema.get("required", ())} for key in schema["properties"]}
        rule: dict[str, Any] = {"tool": f"{SERVER}.{name}", "arguments": arguments}
        if name in scopes["reads"]:
            rules.append(rule)
        elif (forms := asked.get(name, asked.get("*"))) == "ask":
            rules.append(rule | {"approval": True})
        elif forms is not None:
            unless = {key: forms.get(key, _OWN_WORDS) | optional for key, optional in arguments.items()}
            limit = {"max_calls": count} if (count := forms.get("max_calls", 1)) else {}
            rules.append(rule | limit | {"approval": {"unless": unless}})
    return {"allow": rules}
