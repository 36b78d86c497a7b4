"""The first configuration and policy for a tool server. Whatever the server says stays text in both."""

import math
import textwrap
from collections.abc import Mapping
from typing import Any

import yaml

from memplane.agents.cedar_text import entity
from memplane.agents.flat_schema import types_of
from memplane.agents.schemas import Schema
from memplane.agents.tools.pins import Tool

POLICY_FILE = "policy.cedar"
MAX_READS = 5
COMMENT_CHARS = 100
_TYPES = ("string", "integer", "number", "boolean", "array", "object", "null")


def configuration_text(name: str, server: Mapping[str, Any], tools: Mapping[str, Tool]) -> str:
    """`server` is the section under `tools`, as it is to be written."""
    reads = [literal(key) for key, tool in tools.items() if tool.claims_read_only]
    return "".join(
        [
            "# The server itself says that the tools under `read_only` change nothing. Take out any that does.\n",
            _yaml({"tools": {name: {**server, "read_only": reads}}}),
            f"\npolicy: {POLICY_FILE}\n\n",
            "# A call with side effects waits for a person. So does a read whose text may have come from a tool.\n",
            "# Delete the rules that you do not need. Pin an argument with `parameter`, `from`, `under` or `hosts`,\n",
            "# and then its rule can go without `approval`.\n",
            _yaml({"templates": {name: {"allow": []}}}).replace(" []", ""),
            "\n".join(textwrap.indent(_rule_text(f"{name}.{key}", tool), " " * 6) for key, tool in tools.items()),
        ]
    )


def policy_text(name: str, tools: Mapping[str, Tool]) -> str:
    actions = ",\n".join("    " + entity("Action", f"{name}.{key}") for key in tools)
    return (
        "// A call must be in its template's scope and be permitted here. A `forbid` overrides any `permit`.\n"
        f"permit (\n  principal,\n  action in [\n{actions}\n  ],\n  resource == {entity('Template', name)}\n);\n"
    )


def literal(text: str) -> str:
    """As a value of the configuration, in which `${` would begin a variable."""
    return text.replace("${", "$${")


def _rule_text(full_name: str, tool: Tool) -> str:
    rule: dict[str, Any] = {"tool": literal(full_name), "max_calls": MAX_READS if tool.claims_read_only else 1}
    if tool.required:
        rule["arguments"] = {name: _form(tool.arguments[name]) for name in tool.required}
    if not tool.claims_read_only:
        rule["approval"] = True
    elif texts := [name for name in tool.required if _takes_any_text(tool.arguments[name])]:
        rule["approval"] = {"unless": {name: {"origin": "trusted"} for name in texts}}
    remarks = [tool.description]
    for name, schema in tool.arguments.items():
        if name not in tool.required:
            remarks.append(f"  {name} (optional, and left out): {schema.get('description', '')}".rstrip(": "))
        elif schema.get("description"):
            remarks.append(f"  {name}: {schema['description']}")
    return "".join(_comment(remark) for remark in remarks if remark.strip()) + _yaml([rule])


def _form(schema: Schema) -> Schema:
    """The gate holds a call to the rest of the tool's schema in any case."""
    kinds = [kind for kind in _TYPES if kind in types_of(schema)]
    return {"type": kinds[0] if len(kinds) == 1 else kinds} if kinds else {}


def _takes_any_text(schema: Schema) -> bool:
    if schema.keys() & {"const", "enum"}:
        return False
    return not types_of(schema) or any(kind in types_of(schema) for kind in ("string", "array", "object"))


def _comment(text: str) -> str:
    """On one line, with no character that YAML refuses or takes for a line break."""
    line = "".join(char if char.isprintable() else " " for char in text[: 4 * COMMENT_CHARS])
    line = ("  " if text.startswith("  ") else "") + " ".join(line.split())
    return f"# {line[:COMMENT_CHARS].rstrip()}{'...' if line[COMMENT_CHARS:] else ''}\n"


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_str(self, data: str) -> yaml.ScalarNode:
        """Only between double quotes is a line break escaped."""
        is_plain = data.isprintable() and "${" not in data
        return self.represent_scalar("tag:yaml.org,2002:str", data, style=None if is_plain else '"')

    def represent_keys(self, data: dict[str, Any]) -> yaml.MappingNode:
        """A form takes one line."""
        is_form = data.keys() <= {"type", "origin"} and not any(isinstance(each, dict) for each in data.values())
        return self.represent_mapping("tag:yaml.org,2002:map", data, flow_style=is_form)


_Dumper.add_representer(str, _Dumper.represent_str)
_Dumper.add_representer(dict, _Dumper.represent_keys)


def _yaml(value: Any) -> str:
    return yaml.dump(
        value, Dumper=_Dumper, default_flow_style=None, sort_keys=False, allow_unicode=True, width=math.inf
    )
