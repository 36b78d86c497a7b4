"""What commands print. Results go to standard output; progress and errors go to standard error."""

import sys
from collections.abc import Iterable, Sequence


class CommandError(Exception):
    """Ends the command with one line: the cause and the fix."""


def progress(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def printable(value: object) -> str:
    """Text from a model or a tool, with no control character left to steer the terminal."""
    return "".join(char if char.isprintable() else " " if char.isspace() else "\ufffd" for char in str(value))


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]], whole: Sequence[str] = ()) -> None:
    """The columns of `whole` are never folded, so that they can be copied."""
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    headers = (Column(name, overflow="fold", no_wrap=name in whole) for name in columns)
    table = Table(*headers, box=box.SIMPLE_HEAD, show_edge=False)
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    Console(width=None if sys.stdout.isatty() else 160).print(table)
