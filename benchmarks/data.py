"""The text that benchmarks cut their prompts from."""

import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

MLPERF_FILE = "mlperf-edge-agentic/agentic_coding_2.5h.jsonl"
MLPERF_SOURCE = "github.com/mlcommons/endpoints, under examples/11_Edge_Agentic_Example"
MAX_TEXT_BYTES = 256 << 20
_MAX_CHARS_PER_TOKEN = 24
_TEXT_KEYS = ("content", "reasoning_content", "text", "prompt")


class BenchmarkError(Exception):
    """A benchmark cannot run, or its result would mean nothing. The message gives the cause and the fix."""


def published_file(relative_path: str, source: str) -> Path:
    path = Path(os.environ.get("MEMPLANE_BENCH_DATA", "."), relative_path)
    if not path.is_file():
        raise BenchmarkError(
            f"{path} is missing. It is published at {source}. "
            f"Save it as {relative_path} in a folder, and set MEMPLANE_BENCH_DATA to that folder."
        )
    return path


def read_text(path: Path) -> str:
    """A text file whole; of a JSON Lines file, the messages."""
    try:
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise BenchmarkError(f"{path} is larger than {MAX_TEXT_BYTES >> 20} MiB. Give a part of it.")
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise BenchmarkError(f"{path} cannot be read: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise BenchmarkError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    if path.suffix.lower() not in (".jsonl", ".ndjson"):
        return text
    messages: list[str] = []
    for number, line in enumerate(text.split("\n"), 1):
        try:
            messages += _messages(json.loads(line)) if line.strip() else ()
        except (ValueError, RecursionError):
            raise BenchmarkError(f"{path}, line {number}, is not JSON. Give one JSON object on each line.") from None
    return "\n".join(messages)


def spread_cuts(path: Path, text: str, encode: Callable[[str], list[int]], count: int, length: int) -> list[list[int]]:
    """Runs of `length` tokens, which start at places spread evenly through the text."""
    window = length * _MAX_CHARS_PER_TOKEN
    cuts = []
    for index in range(count):
        start = index * max(len(text) - window, 0) // count
        cuts.append(encode(text[start : start + window])[:length])
        if len(cuts[-1]) < length:
            raise BenchmarkError(f"{path} holds too little text. Give at least {length} tokens of it.")
    return cuts


def _messages(value: Any) -> Iterator[str]:
    if isinstance(value, list):
        for item in value:
            yield from _messages(item)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from [item] if isinstance(item, str) and key.lower() in _TEXT_KEYS else _messages(item)
