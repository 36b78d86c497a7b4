"""`memplane init`: writes a configuration and a policy for one MCP server, from the tools that it offers."""

import asyncio
import difflib
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from memplane.agents import starter
from memplane.agents.config import WorkflowsConfig
from memplane.agents.tools.pins import Tool
from memplane.agents.tools.server import ToolServer, ToolUnavailable
from memplane.agents.workflow import shortened
from memplane.cli.output import CommandError, printable, progress
from memplane.cluster.config.file import validate
from memplane.cluster.config.schema import ConfigError

CONFIG_FILE = "memplane.yaml"
SECRET_VARIABLE = "OAUTH_CLIENT_SECRET"
MAX_TOOLS = 40
MAX_NAME_CHARS = 256


def server_section(
    server: Sequence[str],
    variables: Sequence[str],
    token_variable: str | None,
    issuer: str | None,
    client_id: str | None,
    scopes: Sequence[str],
) -> dict[str, Any]:
    """As the file will hold it: a secret is only named."""
    is_url = len(server) == 1 and server[0].lower().startswith(("http://", "https://"))
    words = list(map(starter.literal, server))
    section: dict[str, Any] = {"url": words[0]} if is_url else {"command": words}
    if variables:
        section["env"] = {variable: _reference(variable) for variable in variables}
    if token_variable:
        section["headers"] = {"Authorization": f"Bearer {_reference(token_variable)}"}
    if issuer or client_id or scopes:
        if not issuer or not client_id:
            raise CommandError(f"OAuth needs both --issuer and --client-id, and the secret in {SECRET_VARIABLE}.")
        section["oauth"] = {
            "issuer": starter.literal(issuer),
            "client_id": starter.literal(client_id),
            "client_secret": _reference(SECRET_VARIABLE),
            "scopes": list(map(starter.literal, scopes)),
        }
    return section


def write_starter(name: str, section: Mapping[str, Any], wanted: Sequence[str]) -> None:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]{0,63}", name):
        raise CommandError("--name takes a letter, and then up to 63 letters, digits, `_` or `-`.")
    for file in (CONFIG_FILE, starter.POLICY_FILE):
        if os.path.lexists(file):
            raise CommandError(f"{file} exists, and is left as it is. Run this in another folder, or move that file.")
    try:
        config = validate({"tools": {name: section}}, Path.cwd())
    except ConfigError as error:
        raise CommandError(f"The server cannot be configured so: {printable(error)}") from None
    tools = _chosen(name, asyncio.run(_offered(name, config)), wanted)
    _write_all_or_none(
        {
            CONFIG_FILE: starter.configuration_text(name, section, tools),
            starter.POLICY_FILE: starter.policy_text(name, tools),
        }
    )
    num_reads = sum(tool.claims_read_only for tool in tools.values())
    print(f"Wrote {CONFIG_FILE} and {starter.POLICY_FILE}.")
    print(f"Tools in the template '{name}': {num_reads} that read, and {len(tools) - num_reads} with side effects.")
    print(f"Read and narrow both files. Then run `memplane doctor {CONFIG_FILE}`, and `memplane up {CONFIG_FILE}`.")


def _reference(variable: str) -> str:
    is_name = re.fullmatch(r"[A-Za-z_]\w*", variable, re.ASCII) and variable in os.environ
    if not is_name:  # It is not shown, since it may be a secret.
        raise CommandError("--env and --token-env take the name of a variable that is set, not its value. Export it.")
    return f"${{{variable}}}"


async def _offered(name: str, config: WorkflowsConfig) -> dict[str, Tool]:
    server = ToolServer(name, config.tools[name], config.folder, config.state_dir / "tool-logs")
    try:
        return await server.tools()
    except ToolUnavailable as error:
        raise CommandError(printable(f"{error} {error.detail}")) from None
    finally:
        await server.close()


def _chosen(server: str, offered: Mapping[str, Tool], wanted: Sequence[str]) -> dict[str, Tool]:
    for name in wanted:
        if name not in offered:
            near = "".join(f" Did you mean {each}?" for each in difflib.get_close_matches(name, offered, 1, 0))
            raise CommandError(printable(f"The server does not offer the tool {name}.{near}"))
    tools = {}
    for name in wanted or offered:
        if not name or len(f"{server}.{name}") > MAX_NAME_CHARS:
            progress(printable(f"Left out '{name[:60]}': its name is empty or too long."))
        elif problem := offered[name].why_unusable:
            progress(printable(f"Left out '{name}': {problem}."))
        else:
            tools[name] = offered[name]
    if not tools:
        raise CommandError("The server offers no tool that can be used. Check its command or URL.")
    if len(tools) > MAX_TOOLS and not wanted:
        names = shortened(", ".join(tools), 4000)
        raise CommandError(printable(f"{len(tools)} tools are too many for one template. Choose with --tool: {names}"))
    return tools


def _write_all_or_none(texts: Mapping[str, str]) -> None:
    written = []
    try:
        for name, text in texts.items():
            with Path(name).open("x", encoding="utf-8") as file:
                written.append(Path(name))
                file.write(text)
    except OSError as error:
        for path in written:
            path.unlink()
        raise CommandError(f"Cannot write {name} ({error.strerror}). Run this in a folder of your own.") from None
