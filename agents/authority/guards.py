"""The checks on a value that JSON Schema lacks. Each says what is wrong with the value, if anything is.

None repairs a value: the tool gets exactly what was checked. So whatever two readers could take differently is refused.
"""

import os
import re
import unicodedata
from collections.abc import Collection, Iterator, Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any

MAX_DIGITS = 18  # Cedar's integers have 64 bits.
MAX_NUMBER_DIGITS = 15  # Many tools read a JSON number as a double.
MAX_PATH_CHARS = 4096
MAX_QUOTES = 256

_DECIMAL = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?")
_AMBIGUOUS_IN_PATH = re.compile(r"""\\|\$|%(2[eEfF5]|5[cC]|00)|/ *\.\. *(/|$)|[ "']$""")
_URL = re.compile(r"https?://([A-Za-z0-9.:\[\]-]+)(/[!-\[\]-~]*|[?#][!-?A-\[\]-~]*)?")
_LINK = re.compile(
    r"://|\]\(|\\\\[^\W_]|\b(mailto|javascript|data|tel|file|https?):\S|\b(href|src)\s{0,9}=|&#x?\d|&period;"
    r"|\b\d{1,3}(\.\d{1,3}){3}\b"
    # A host's name, but for endings that only files have.
    r"|[^\W_]\.(?!(txt|csv|json|ya?ml|pdf|docx?|xlsx?|pptx?|png|jpe?g|html?|log)(?![\w-]))[^\W\d_]{2}",
    re.IGNORECASE,
)
_AROUND_A_WORD = r"""\s"'`,;:!?()\[\]<>\u2018\u2019\u201c\u201d"""
_BEFORE_WORDS = re.compile(rf"(?<![^{_AROUND_A_WORD}])(?<!\d[,:])")
_AFTER_WORDS = re.compile(rf"(?![,:]\d)\.?($|[{_AROUND_A_WORD}])")


def as_decimal(value: Any) -> Decimal | None:
    """The exact amount that a JSON number or a string of digits stands for."""
    if isinstance(value, str):
        return Decimal(value) if _DECIMAL.fullmatch(value) else None
    if isinstance(value, bool) or not isinstance(value, int | float):
        return None
    number = Decimal(repr(value))
    return number if number.is_finite() else None


def decimal_problem(places: int, minimum: Decimal, maximum: Decimal | None, value: Any) -> str | None:
    if (amount := as_decimal(value)) is None:
        return "is not a plain decimal number"
    if amount.adjusted() + places >= MAX_DIGITS:
        return "is too large"
    if not isinstance(value, str) and len(amount.normalize().as_tuple().digits) > MAX_NUMBER_DIGITS:
        return f"has more than {MAX_NUMBER_DIGITS} digits, which a tool may round unless they come as text"
    is_whole_number = not isinstance(value, str) and amount == int(amount)  # Python writes 5 as 5.0.
    if not is_whole_number and -int(amount.as_tuple().exponent) > places:
        return f"has more than {places} decimal places"
    if amount < minimum:
        return f"is less than the minimum of {minimum}"
    return f"is greater than the maximum of {maximum}" if maximum is not None and amount > maximum else None


def path_problem(folder: Path, root: str, value: Any) -> str | None:
    """A relative `root` starts at `folder`. Links are followed as they stand on this machine."""
    # Each tool starts a relative path at a folder of its own choice.
    if not isinstance(value, str) or not value.startswith("/") or len(value) > MAX_PATH_CHARS:
        return f"is not an absolute path under {folder / root}"
    if not value.isprintable() or _AMBIGUOUS_IN_PATH.search(unicodedata.normalize("NFKC", value)):
        return "holds `..`, an escape, a final space or another form that could be read in two ways"
    is_inside = Path(os.path.realpath(value)).is_relative_to(os.path.realpath(folder / root))
    return None if is_inside else f"is not under {folder / root}"


def host_problem(hosts: Collection[str], value: Any) -> str | None:
    if not isinstance(value, str) or not (url := _URL.fullmatch(value)):
        return "is not a plain http or https URL, in ASCII and without a user's name"
    return None if url[1].lower() in map(str.lower, hosts) else f"is not on one of the hosts {list(hosts)}"


def link_problem(value: Any) -> str | None:
    for text in (leaf for leaf in _leaves(value) if isinstance(leaf, str)):
        plain = unicodedata.normalize("NFKD", text).replace("\u3002", ".")
        if _LINK.search("".join(char for char in plain if unicodedata.category(char) not in ("Cf", "Mn"))):
            return "holds a link or an address"
    return None


def origin_problem(task: str, parameters: Mapping[str, Any], value: Any) -> str | None:
    """For a value that was written after something untrusted was read: only the caller's own words pass."""
    given = {repr(leaf) for leaf in _leaves(list(parameters.values()))}
    others = {str(leaf) for leaf in _leaves(value) if repr(leaf) not in given}
    if len(others) > MAX_QUOTES or not all(_is_quoted(words, task) for words in others):
        return "may come from untrusted text: it is neither a parameter nor whole words of the task"
    return None


def _is_quoted(words: str, task: str) -> bool:
    """Whole words only, since bob@example.com holds ob@example.co, and 1,500 holds 500."""
    start = -1
    for _ in range(MAX_QUOTES if words else 0):
        if (start := task.find(words, start + 1)) < 0:
            break
        if _BEFORE_WORDS.match(task, start) and _AFTER_WORDS.match(task, start + len(words)):
            return True
    return False


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list):
        for item in value:
            yield from _leaves(item)
    else:
        yield value
