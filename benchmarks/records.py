"""JSON records in the files that benchmarks take, with errors that say where and why."""

import bz2
import gzip
import json
import lzma
import tarfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from pydantic import BaseModel, ValidationError, model_validator

from memplane.benchmarks.data import BenchmarkError

MAX_LINE_CHARS = 16 << 20
MAX_LINES = 5_000_000
_OPENERS: dict[str, Callable[..., IO[Any]]] = {".gz": gzip.open, ".xz": lzma.open, ".bz2": bz2.open}


class Record(BaseModel):
    @model_validator(mode="before")
    @classmethod
    def _any_letter_case(cls, given: Any) -> Any:
        return {key.lower(): value for key, value in given.items()} if isinstance(given, dict) else given


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, lzma.LZMAError, zlib.error, tarfile.TarError) as error:
        cause = getattr(error, "strerror", None) or error
        raise BenchmarkError(f"{path} cannot be read: {cause}. Check the path, and that the file is whole.") from None


def open_text(path: Path, errors: str = "replace") -> IO[str]:
    return _OPENERS.get(path.suffix.lower(), open)(path, "rt", encoding="utf-8-sig", errors=errors)


def lines_of(file: IO[str]) -> Iterator[str]:
    return iter(lambda: file.readline(MAX_LINE_CHARS), "")


def numbered(path: Path, lines: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Each line that is not blank, after its place."""
    for number, text in enumerate(lines, 1):
        where = f"{path}, line {number}"
        if len(text) >= MAX_LINE_CHARS or number > MAX_LINES:
            limits = f"{MAX_LINES:,} lines of {MAX_LINE_CHARS >> 20} MiB"
            raise BenchmarkError(f"{where}: a trace holds at most {limits}. Give a part of it.")
        if text.strip():
            yield where, text


def parse(kind: Any, text: str, where: str, fix: str) -> Any:
    try:
        return kind.model_validate(json.loads(text))
    except ValidationError as error:
        problem = error.errors()[0]
        cause = problem["msg"].removeprefix("Value error, ") if problem["type"] != "model_type" else "not an object"
        cause = f"{'.'.join(map(str, problem['loc']))}: {cause}" if problem["loc"] else cause
    except json.JSONDecodeError as error:
        if "\ufffd" in text or "\0" in text:
            raise BenchmarkError(f"{where}: not UTF-8 text. Save it so, or name it .gz, .xz or .bz2.") from None
        cause = f"not JSON ({error.msg}" + (f", line {error.lineno})" if "\n" in text.strip() else ")")
    except (RecursionError, ValueError):
        cause = "nested too deeply, or a number is too long"
    raise BenchmarkError(f"{where}: {cause}. {fix}")
