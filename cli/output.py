"""What commands print. Results go to standard output; progress and errors go to standard error."""

import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime

_JOINERS = "\u200c\u200d"  # Persian and emoji are written with these.


class CommandError(Exception):
    """Ends the command with one line: the cause and the fix."""


def progress(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def printable(value: object) -> str:
    """Text from a model or a tool, with no control character left to steer the terminal."""
    return "".join(char if char.isprintable() else " " if char.isspace() else "\ufffd" for char in str(value))


def printable_lines(text: str) -> str:
    """As `printable`, but it keeps its lines and tabs."""
    return "".join(char if char in f"\n\t{_JOINERS}" else printable(char) for char in text.replace("\r", ""))


def exact_json(value: object) -> str:
    """JSON in which every invisible character is spelt out, for a person who must see just what it holds."""
    text = json.dumps(value, ensure_ascii=False)
    return "".join(char if char.isprintable() else json.dumps(char)[1:-1] for char in text)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def local_time(unix_s: float) -> str:
    return datetime.fromtimestamp(unix_s).strftime("%Y-%m-%d %H:%M:%S")


def print_fields(fields: Mapping[str, object], indent: str = "") -> None:
    """One to a line, with the values in a column. A field that is None or empty is left out."""
    shown = {name: value for name, value in fields.items() if value not in (None, "")}
    width = max(map(len, shown), default=0) + 2
    for name, value in shown.items():
        print(printable(f"{indent}{name + ':':<{width}}{value}"), flush=True)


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
