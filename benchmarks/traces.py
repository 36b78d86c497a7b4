"""Reads recorded traffic: Mooncake's JSON Lines, and the published Claude Code sessions."""

import bz2
import gzip
import io
import itertools
import json
import lzma
import math
import re
import statistics
import tarfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Annotated, Any, NamedTuple

from pydantic import BaseModel, Field, StrictInt, ValidationError, model_validator

from memplane.benchmarks.data import BenchmarkError, published_file
from memplane.kvpool.keys import Key
from memplane.kvpool.policy import Turn

MOONCAKE_FILE = "mooncake/conversation_trace.jsonl"
MOONCAKE_SOURCE = "github.com/kvcache-ai/Mooncake, under FAST25-release/traces"
SESSIONS_FILE = "claude-code-sessions/sessions.tar.xz"
SESSIONS_SOURCE = "github.com/callanjfox/kv-cache-tester, under traces"
BLOCK_TOKENS = 512
MAX_LINE_CHARS, MAX_SESSION_BYTES = 16 << 20, 256 << 20
MAX_LINES, MAX_BLOCKS = 5_000_000, 50_000_000
_SESSION_STARTS_S = 3600
_OPENERS: dict[str, Callable[..., IO[Any]]] = {".gz": gzip.open, ".xz": lzma.open, ".bz2": bz2.open}
_Count = Annotated[int, Field(ge=0, le=1 << 40)]
_Time = Annotated[float, Field(ge=0, le=1e15, strict=True)]


class Request(NamedTuple):
    time_s: float
    turn: Turn


class _Record(BaseModel):
    @model_validator(mode="before")
    @classmethod
    def _any_letter_case(cls, given: Any) -> Any:
        return {key.lower(): value for key, value in given.items()} if isinstance(given, dict) else given


class _Line(_Record):
    timestamp: _Time
    input_length: _Count
    output_length: _Count
    hash_ids: list[StrictInt]


class _Call(_Record):
    t: _Time
    out: _Count = 0
    stop: str | None = None
    hash_ids: list[StrictInt] = []
    requests: list["_Call"] = []
    """A sub-agent's, timed from its start."""


class _Session(_Record):
    block_size: Annotated[int, Field(ge=1, le=1 << 20)]
    requests: list[_Call]


class _Keys:
    """Chains ids, so that one id after two different prefixes names two blocks."""

    def __init__(self, path: Path) -> None:
        self._path, self._num_blocks = path, 0
        self._keys: dict[tuple[object, int], Key] = {}

    def chain(self, root: object, ids: Sequence[int]) -> list[Key]:
        self._num_blocks += len(ids)
        if self._num_blocks > MAX_BLOCKS:
            raise BenchmarkError(f"{self._path} has more than {MAX_BLOCKS:,} blocks. Give a part of it.")
        keys = []
        for block_id in ids:
            root = key = self._keys.setdefault((root, block_id), len(self._keys).to_bytes(8))
            keys.append(key)
        return keys


def published_traces() -> dict[str, Path]:
    return {
        "mooncake": published_file(MOONCAKE_FILE, MOONCAKE_SOURCE),
        "claude": published_file(SESSIONS_FILE, SESSIONS_SOURCE),
    }


def read_trace(path: Path) -> list[Request]:
    """In order of time, with no two at the same moment."""
    try:
        requests = (
            _read_sessions(path, _session_files(path)) if path.is_dir() or _is_archive(path) else _read_file(path)
        )
    except (OSError, EOFError, lzma.LZMAError, zlib.error, tarfile.TarError) as error:
        cause = getattr(error, "strerror", None) or error
        raise BenchmarkError(f"{path} cannot be read: {cause}. Check the path, and that the file is whole.") from None
    if not (requests := sorted((each for each in requests if each.turn.keys), key=lambda each: each.time_s)):
        raise BenchmarkError(
            f"{path} holds no request with a block. Give a Mooncake trace, not in a tar, or Claude Code sessions."
        )
    first_s = requests[0].time_s
    return [Request(time_s - first_s + index * 1e-6, turn) for index, (time_s, turn) in enumerate(requests)]


def _open_text(path: Path) -> IO[str]:
    return _OPENERS.get(path.suffix.lower(), open)(path, "rt", encoding="utf-8-sig", errors="replace")


def _is_archive(path: Path) -> bool:
    return bool(re.search(r"\.(tgz|tar(\.(gz|xz|bz2))?)$", path.name.lower()))


def _read_file(path: Path) -> list[Request]:
    """It is opened once, since it may be a pipe."""
    with _open_text(path) as file:
        start = file.read(4096) + file.readline(MAX_LINE_CHARS)
        if re.search(r'"requests"\s*:\s*\[', start[:4096].lower().partition('"input_length"')[0]):
            return _read_sessions(path, [(str(path), start + file.read(MAX_SESSION_BYTES + 1))])
        return _read_lines(path, itertools.chain(io.StringIO(start), iter(lambda: file.readline(MAX_LINE_CHARS), "")))


def _read_lines(path: Path, texts: Iterable[str]) -> list[Request]:
    keys, lines = _Keys(path), []
    for number, text in enumerate(texts, 1):
        where = f"{path}, line {number}"
        if len(text) >= MAX_LINE_CHARS or number > MAX_LINES:
            limits = f"{MAX_LINES:,} lines of {MAX_LINE_CHARS >> 20} MiB"
            raise BenchmarkError(f"{where}: a trace holds at most {limits}. Give a part of it.")
        if text.strip():
            line = _parse(_Line, text, where, "Give timestamp, input_length, output_length and hash_ids as JSON.")
            lines.append((line.timestamp, line.input_length, line.output_length, keys.chain(None, line.hash_ids)))
    # Mooncake's blocks hold 512 tokens. Others who use its format choose their own size, and do not record it.
    sizes = [max(num_in / len(blocks), 1) for _, num_in, _, blocks in lines if blocks]
    size = 2 ** math.ceil(math.log2(statistics.median(sizes)) - 0.25) if sizes else BLOCK_TOKENS
    return [
        Request(time_ms / 1000, Turn(blocks, min(num_in // size, len(blocks)), size, num_out))
        for time_ms, num_in, num_out, blocks in lines
    ]


def _read_sessions(path: Path, files: Iterable[tuple[str, str]]) -> list[Request]:
    """Their starts are spread over an hour, and their blocks are joined into blocks of 512 tokens."""
    keys, sessions = _Keys(path), []
    for name, content in files:
        if len(content) > MAX_SESSION_BYTES:
            raise BenchmarkError(f"{name} is larger than {MAX_SESSION_BYTES >> 20} MiB. Give a part of it.")
        session = _parse(_Session, content, name, "Give a session in the published form.")
        step, requests = max(BLOCK_TOKENS // session.block_size, 1), []
        for time_s, call in _each_call(session.requests, 0):
            blocks = keys.chain(name, call.hash_ids[step - 1 :: step])  # Ids are local to a session.
            turn = Turn(blocks, len(blocks), step * session.block_size, call.out, tool_call=call.stop == "tool_use")
            requests.append(Request(time_s, turn))
        sessions.append((Path(name).name, requests))
    return [
        Request(time_s + index * _SESSION_STARTS_S / len(sessions), turn)
        for index, (_, requests) in enumerate(sorted(sessions, key=lambda each: each[0]))
        for time_s, turn in requests
    ]


def _session_files(path: Path) -> Iterator[tuple[str, str]]:
    def is_session(name: str) -> bool:
        return name.lower().endswith(".json") and not Path(name).name.startswith(".")

    if not path.is_dir():
        with tarfile.open(path) as archive:
            for member in archive:
                if member.isfile() and is_session(member.name) and (content := archive.extractfile(member)):
                    yield f"{path}/{member.name}", content.read(MAX_SESSION_BYTES + 1).decode("utf-8-sig", "replace")
    else:
        for each in sorted(each for each in path.iterdir() if is_session(each.name)):
            with _open_text(each) as file:
                yield str(each), file.read(MAX_SESSION_BYTES + 1)


def _each_call(calls: list[_Call], start_s: float) -> Iterator[tuple[float, _Call]]:
    for call in calls:
        yield start_s + call.t, call
        yield from _each_call(call.requests, start_s + call.t)


def _parse(kind: Any, text: str, where: str, fix: str) -> Any:
    try:
        return kind.model_validate(json.loads(text))
    except ValidationError as error:
        problem = error.errors()[0]
        cause = f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}" if problem["loc"] else "not an object"
    except json.JSONDecodeError as error:
        if "\ufffd" in text or "\0" in text:
            raise BenchmarkError(f"{where}: not UTF-8 text. Save it so, or name it .gz, .xz or .bz2.") from None
        cause = f"not JSON ({error.msg}" + (f", line {error.lineno})" if kind is _Session else ")")
    except (RecursionError, ValueError):
        cause = "nested too deeply, or a number is too long"
    raise BenchmarkError(f"{where}: {cause}. {fix}")
