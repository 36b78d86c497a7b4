"""A small helpdesk as an MCP server. Tickets and notes are text files under the working directory."""

import re
from pathlib import Path

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server = MCPServer("notes", log_level="WARNING")


def ticket_file(ticket: str) -> Path:
    path = Path("tickets", f"{ticket}.txt")
    if not re.fullmatch(r"T-[0-9]{1,8}", ticket) or not path.is_file():
        raise ToolError(f"There is no ticket {ticket!r}. Name one of the files in tickets/, such as T-1001.")
    return path


@server.tool(structured_output=False)
def read_ticket(ticket: str) -> str:
    """Read what the customer wrote."""
    return ticket_file(ticket).read_text(encoding="utf-8-sig").strip()


@server.tool(structured_output=False)
def write_note(ticket: str, text: str) -> str:
    """Add a note to a ticket."""
    path = Path("notes", ticket_file(ticket).name)
    path.parent.mkdir(exist_ok=True)
    with path.open("a", encoding="utf-8") as notes:
        notes.write(text + "\n")
    return f"The note was added to {path}."


@server.tool(structured_output=False)
def delete_ticket(ticket: str) -> str:
    """Delete a ticket for good."""
    ticket_file(ticket).unlink()
    return f"{ticket} was deleted."


if __name__ == "__main__":
    server.run()
