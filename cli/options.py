"""The options and the help that several commands share."""

from typing import Annotated

import typer

SERVER_HELP = (
    "It calls the server at MEMPLANE_URL (by default http://127.0.0.1:8000), with the API key in MEMPLANE_API_KEY if "
    "the server has keys."
)
LimitOption = Annotated[int, typer.Option(min=1, max=100_000, help="The most to list.")]
AfterOption = Annotated[
    str | None, typer.Option(metavar="ID", help="Begin after this id, the last of an earlier list.")
]
JsonLinesOption = Annotated[bool, typer.Option("--json", help="Print each as a line of JSON, in place of the table.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the server's answer as JSON.")]


def command_group(description: str) -> typer.Typer:
    return typer.Typer(no_args_is_help=True, rich_markup_mode=None, help=description)
