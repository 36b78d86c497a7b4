"""The commands of MCP's reference servers. `make setup-tools` installs those from npm."""

from pathlib import Path

from programs import program

GIT = ["python", "-m", "mcp_server_git"]


def npm_server(name):
    return program(str(Path(__file__).parents[2] / f"build/tools/node_modules/.bin/mcp-server-{name}"))
