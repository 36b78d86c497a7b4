"""The tools and settings of a Responses request, wherever they stand in it, in forms that vLLM honours."""

from typing import Any, NamedTuple

from memplane.cluster.serving.content.blocks import Block, objects, refusal

_SHOWN_TOOLS = ("function", "custom", "namespace", "tool_search")
_TOOL_ITEMS = ("additional_tools", "tool_search_output")


class Tools(NamedTuple):
    ignored: list[str]
    """Tools that their maker would run, and grammars."""
    namespaces: dict[str, str]
    """Of the custom tools that were taken out of one, by name."""


def apply_updates(body: dict[str, Any]) -> None:
    """Takes out each `configuration_update` item. Its settings hold from then on, so the last ones decide the reply."""
    updates = [(where, item) for where, item in objects(body, "input") if _is_update(item)]
    for where, update in updates:
        if update.get("tools"):
            raise refusal(f"{where}.tools", "a change of tools", "Send the tools that hold now in `tools`")
        for name in ("reasoning", "text"):
            settings = body.get(name) or {}
            if isinstance(update.get(name), dict) and isinstance(settings, dict):
                settings |= update[name]
                body[name] = settings
    if updates:
        body["input"] = [item for item in body["input"] if not _is_update(item)]


def admit_tools(body: dict[str, Any]) -> Tools:
    tools = Tools([], {})
    for holder in [body, *(item for _, item in objects(body, "input") if item.get("type") in _TOOL_ITEMS)]:
        for where, tool in list(objects(holder, "tools")):
            if tool.get("type") == "namespace":
                holder["tools"] += _take_custom_tools(tool, where, tools.namespaces)
        if tools.namespaces and isinstance(holder.get("tools"), list):
            holder["tools"] = [
                tool for tool in holder["tools"] if not isinstance(tool, dict) or tool.get("tools") != []
            ]
        for _, tool in objects(holder, "tools"):
            form = tool.get("format")
            if tool.get("type") not in _SHOWN_TOOLS:
                tools.ignored.append(f"tools.{tool.get('type')}")
            elif isinstance(form, dict) and form.get("type") == "grammar":  # vLLM cannot enforce it.
                rule = f"The input must follow this {form.get('syntax')} grammar:\n{form.get('definition')}"
                tool["description"] = f"{tool.get('description') or ''}\n\n{rule}".lstrip()
                tool["format"] = {"type": "text"}
                tools.ignored.append("tools.format")
    return tools


def _is_update(item: object) -> bool:
    return isinstance(item, dict) and item.get("type") == "configuration_update"


def _take_custom_tools(namespace: Block, where: str, namespaces: dict[str, str]) -> list[Block]:
    """vLLM shows the model only a namespace's functions."""
    custom = [tool for _, tool in objects(namespace, "tools") if tool.get("type") == "custom"]
    for tool in custom:
        if namespaces.setdefault(str(tool.get("name")), str(namespace.get("name"))) != namespace.get("name"):
            raise refusal(where, "a namespace with a custom tool whose name another has", "Rename one")
    if custom:
        namespace["tools"] = [
            tool for tool in namespace["tools"] if not isinstance(tool, dict) or tool.get("type") != "custom"
        ]
    return custom
