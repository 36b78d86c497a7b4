"""Scores tool calls after the manner of MLPerf Edge Agentic: by the programs that their shell commands run."""

import json
import re
import shlex
from collections import Counter
from contextlib import suppress
from typing import Any

_PREFIXES = {"sudo", "env", "time", "nice", "exec", "command", "do", "then", "else", "if", "while"}
_IGNORED = {"cd", "echo", "for", "done", "fi"}


def score(recorded: list[Any], made: list[Any]) -> float | None:
    """Intersection over union, repeats counted. None if the recorded calls run nothing."""
    wanted = _programs(recorded)
    got = _programs(made)
    return (wanted & got).total() / (wanted | got).total() if wanted else None


def _programs(calls: list[Any]) -> Counter[str]:
    """A call that holds no command counts as its tool's name."""
    found: Counter[str] = Counter()
    for function in (call["function"] for call in calls):
        try:
            found.update(_in_command(json.loads(function["arguments"])["command"].strip()))
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            found[function["name"]] += 1
    return found


def _in_command(command: str) -> list[str]:
    words = shlex.shlex(_without_documents(command), posix=True, punctuation_chars="|&;\n")
    words.whitespace = " \t\r"
    words.whitespace_split = True
    words.commenters = ""
    names = []
    is_first = True
    last = ""
    with suppress(ValueError):  # A quote that never closes.
        for word in words:
            if word and not word.strip("|&;\n") and not last.endswith((">", "<")):
                is_first = True
            elif is_first and word not in _PREFIXES and "=" not in word:
                names.append(word.rpartition("/")[2].rstrip("0123456789."))
                is_first = False
            last = word
    return [name for name in names if name and name not in _IGNORED]


def _without_documents(command: str) -> str:
    """Less its comments and the bodies of its here-documents."""
    kept = []
    closer = None
    for line in command.split("\n"):
        if closer:
            closer = None if line.strip() == closer else closer
        elif not line.lstrip().startswith("#"):
            kept.append(line)
            closer = opened[1] if (opened := re.search(r"""(?<!<)<<-? ?['"]?([A-Za-z_]\w*)""", line)) else None
    return "\n".join(kept)
