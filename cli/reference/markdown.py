"""The Markdown that all pages of the reference share."""

import inspect
import re
from collections.abc import Iterable, Sequence

_CODE_OR_TAG = re.compile(r"`[^`]*`|</?\w+>")  # Outside code, a word such as <think> would vanish as HTML.
_PAGE = re.compile(r"(?<![\w/`(])docs/([\w/-]+\.md)(#[\w-]+)?")


class MissingDescription(Exception):
    """Something that users can see is not described in the code."""


def described(text: str | None, what: str) -> str:
    """A docstring or a help text as Markdown. A page that it names, as docs/concepts.md, becomes a link."""
    if not text or not text.strip():
        raise MissingDescription(f"{what} has no description. Give it one in the code.")
    text = _CODE_OR_TAG.sub(lambda match: match[0] if match[0].startswith("`") else f"`{match[0]}`", text)
    return _PAGE.sub(r"[\1](../\1\2)", inspect.cleandoc(text))


def anchor(heading: str) -> str:
    """As GitHub makes it."""
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


def link(heading: str, text: str | None = None) -> str:
    """To a heading of the same page."""
    return f"[{text or heading}](#{anchor(heading)})"


def code(values: Iterable[object]) -> str:
    return ", ".join(f"`{value}`" for value in values)


def choices(values: Iterable[object]) -> str:
    *others, last = values
    return f"{code(others)} or `{last}`" if others else f"`{last}`"


def bounds(least: float | None, most: float | None) -> str:
    """Both are inclusive. Empty if there is neither."""
    if least is not None and most is not None:
        return f"{_number(least)} to {_number(most)}"
    if least is not None:
        return f"at least {_number(least)}"
    return "" if most is None else f"at most {_number(most)}"


def _number(value: float) -> str:
    return f"{int(value):,}" if value == int(value) else str(value)


def table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A column that is empty in every row is left out."""
    cells = [[" ".join(cell.split()).replace("|", r"\|") for cell in row] for row in rows]
    kept = [index for index in range(len(columns)) if any(row[index] for row in cells)]
    lines = [columns, ["---"] * len(columns), *cells]
    return "\n".join(f"| {' | '.join(line[index] for index in kept)} |" for line in lines)
