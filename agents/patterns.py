"""JSON Schema's `pattern`, in bounded time.

The validator's linear engine takes most patterns. Its other engine, for lookarounds and backreferences, cannot be
interrupted, can take minutes within its limit of steps, and reads \\d as any script's digits. So those go to `regex`.
"""

import re
import time
from functools import lru_cache

import regex
from jsonschema_rs import Draft202012Validator, RegexOptions

MAX_MATCHING_S = 0.25
LINEAR = RegexOptions(size_limit=32 << 20)  # \p{L}{1,255} takes more than the library's own 10 MiB.
LONG_TEXT_CHARS = 4096  # The linear engine takes the text's length times a repetition's count, and cannot be stopped.

_COUNTED = re.compile(r"\{(?:\d*,)?\d{2}")
_SPACES = r" \t\n\r\f\v"
_ESCAPE_CLASS_OR_END = re.compile(r"\\k<\w+>|\\.|\[(?:\\.|[^\]\\])*\]|\$", re.DOTALL)
# Where an engine's own reading is not the standard's.
_FOR_LINEAR = {r"\b": r"(?-u:\b)", r"\B": r"(?-u:\B)", r"\<": "<", r"\>": ">"}
_FOR_BACKTRACKING = {"$": r"\Z", "[^]": r"[\s\S]"} | {f"\\{letter}": f"(?a:\\{letter})" for letter in "bBdDwW"}
_IN_A_CLASS = {
    r"\d": "0-9",
    r"\D": "\\x00-/:-\U0010ffff",
    r"\w": "_0-9A-Za-z",
    r"\W": "`\\x00-/:-@\\[-^{-\U0010ffff",
}


class Undecided(ValueError):
    """The check has no answer, so the value passes neither it nor its negation."""


class Matcher:
    """Its matches share one budget of CPU time."""

    def __init__(self) -> None:
        self._left_s = MAX_MATCHING_S

    def matches(self, pattern: str, text: str) -> bool:
        """Raises Undecided."""
        is_costly = len(text) > LONG_TEXT_CHARS and _COUNTED.search(pattern)
        engine = _compile_backtracking(pattern) if is_costly else compile_pattern(pattern)
        began_s = time.thread_time()
        try:
            if self._left_s <= 0:
                raise TimeoutError
            if isinstance(engine, Draft202012Validator):
                return engine.is_valid(text)
            return engine.search(text, timeout=self._left_s) is not None
        except TimeoutError:
            raise Undecided(f"matching {pattern!r} takes more than {MAX_MATCHING_S:g} s") from None
        finally:
            self._left_s -= time.thread_time() - began_s


@lru_cache(256)
def compile_pattern(pattern: str) -> "Draft202012Validator | regex.Pattern[str]":
    """Raises Undecided."""
    try:
        linear = _ESCAPE_CLASS_OR_END.sub(lambda part: _FOR_LINEAR.get(part[0], part[0]), pattern)
        return Draft202012Validator({"pattern": linear}, pattern_options=LINEAR)
    except ValueError:
        return _compile_backtracking(pattern)


@lru_cache(256)
def _compile_backtracking(pattern: str) -> "regex.Pattern[str]":
    try:
        return regex.compile(_ESCAPE_CLASS_OR_END.sub(_for_backtracking, pattern))
    except (regex.error, ValueError) as error:
        raise Undecided(f"the pattern {pattern!r} is not a regular expression ({error})") from None


def with_ascii_spaces(pattern: str) -> str:
    """The standard's \\s also admits spaces and line breaks that a person cannot see."""

    def in_part(part: re.Match[str]) -> str:
        spaces = _SPACES if part[0].startswith("[") else f"[{_SPACES}]"
        return re.sub(r"\\.", lambda escape: spaces if escape[0] == r"\s" else escape[0], part[0])

    return _ESCAPE_CLASS_OR_END.sub(in_part, pattern)


def is_linear(pattern: str) -> bool:
    try:
        return isinstance(compile_pattern(pattern), Draft202012Validator)
    except Undecided:
        return False


def _for_backtracking(part: re.Match[str]) -> str:
    if part[0] in _FOR_BACKTRACKING:
        return _FOR_BACKTRACKING[part[0]]
    if part[0].startswith(r"\k<"):
        return f"(?P={part[0][3:-1]})"
    return re.sub(r"\\.", lambda escape: _IN_A_CLASS.get(escape[0], escape[0]), part[0])
