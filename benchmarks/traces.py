"""Reads recorded traffic: Mooncake's JSON Lines, and the published Claude Code sessions.

Mooncake's format has `timestamp` in ms, `input_length`, `output_length` and `hash_ids` on each line. The file may be
plain, .gz, .xz or .bz2, with up to 5 million lines and 50 million blocks.

Claude Code sessions come as one file, a folder or a tar archive. Their starts are spread over an hour, and their blocks
are joined into blocks of 512 tokens.
"""

import io
import itertools
import math
import re
import statistics
import tarfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import Field, StrictInt

from memplane.benchmarks.data import BenchmarkError, published_file
from memplane.benchmarks.records import MAX_LINE_CHARS, Record, lines_of, numbered, open_text, parse, reading
from memplane.kvpool.index.keys import Key
from memplane.kvpool.policy.base import FinishedRequest

MOONCAKE_FILE = "mooncake/conversation_trace.jsonl"
MOONCAKE_SOURCE = "github.com/kvcache-ai/Mooncake, under FAST25-release/traces"
SESSIONS_FILE = "claude-code-sessions/sessions.tar.xz"
SESSIONS_SOURCE = "github.com/callanjfox/kv-cache-tester, under traces"
BLOCK_TOKENS = 512
MAX_SESSION_BYTES = 256 << 20
MAX_BLOCKS = 50_000_000
_SESSION_STARTS_S = 3600
_Count = Annotated[int, Field(ge=0, le=1 << 40)]
_Time = Annotated[float, Field(ge=0, le=1e15, strict=True)]


class Request(NamedTuple):
    time_s: float
    turn: FinishedRequest


class _Line(Record):
    timestamp: _Time
    input_length: _Count
    output_length: _Count
    hash_ids: list[StrictInt]


class _Call(Record):
    t: _Time
    out: _Count = 0
    stop: str | None = None
    hash_ids: list[StrictInt] = Field(default=[])
    requests: list["_Call"] = Field(default=[])
    """A sub-agent's, timed from its start."""


class _Session(Record):
    block_size: Annotated[int, Field(ge=1, le=1 << 20)]
    requests: list[_Call]


class _Keys:
    """Chains ids, so that one id after two different prefixes names two blocks."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._num_blocks = 0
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
    with reading(path):
        requests = (
            _read_sessions(path, _session_files(path)) if path.is_dir() or _is_archive(path) else _read_file(path)
        )
    if not (requests := sorted((each for each in requests if each.turn.keys), key=lambda each: each.time_s)):
        raise BenchmarkError(
            f"{path} holds no request with a block. Give a Mooncake trace, not in a tar, or Claude Code sessions."
        )
    first_s = requests[0].time_s
    return [Request(time_s - first_s + index * 1e-6, turn) for index, (time_s, turn) in enumerate(requests)]


def _is_archive(path: Path) -> bool:
    return bool(re.search(r"\.(tgz|tar(\.(gz|xz|bz2))?)$", path.name.lower()))


def _read_file(path: Path) -> list[Request]:
    """It is opened once, since it may be a pipe."""
    with open_text(path) as file:
        start = file.read(4096) + file.readline(MAX_LINE_CHARS)
        if re.search(r'"requests"\s*:\s*\[', start[:4096].lower().partition('"input_length"')[0]):
            return _read_sessions(path, [(str(path), start + file.read(MAX_SESSION_BYTES + 1))])
        return _read_lines(path, itertools.chain(io.StringIO(start), lines_of(file)))


def _read_lines(path: Path, texts: Iterable[str]) -> list[Request]:
    keys = _Keys(path)
    lines = []
    for where, text in numbered(path, texts):
        line = parse(_Line, text, where, "Give timestamp, input_length, output_length and hash_ids as JSON.")
        lines.append((line.timestamp, line.input_length, line.output_length, keys.chain(None, line.hash_ids)))
    # Mooncake's blocks hold 512 tokens. Others who use its format choose their own size, and do not record it.
    sizes = [max(num_in / len(blocks), 1) for _, num_in, _, blocks in lines if blocks]
    size = 2 ** math.ceil(math.log2(statistics.median(sizes)) - 0.25) if sizes else BLOCK_TOKENS
    return [
        Request(time_ms / 1000, FinishedRequest(blocks, min(num_in // size, len(blocks)), size, num_out))
        for time_ms, num_in, num_out, blocks in lines
    ]


def _read_sessions(path: Path, files: Iterable[tuple[str, str]]) -> list[Request]:
    """Their starts are spread over an hour, and their blocks are joined into blocks of 512 tokens."""
    keys = _Keys(path)
    sessions = []
    for name, content in files:
        if len(content) > MAX_SESSION_BYTES:
            raise BenchmarkError(f"{name} is larger than {MAX_SESSION_BYTES >> 20} MiB. Give a part of it.")
        session = parse(_Session, content, name, "Give a session in the published form.")
        step = max(BLOCK_TOKENS // session.block_size, 1)
        requests = []
        for time_s, call in _each_call(session.requests, 0):
            blocks = keys.chain(name, call.hash_ids[step - 1 :: step])  # Ids are local to a session.
            turn = FinishedRequest(
                blocks, len(blocks), step * session.block_size, call.out, tool_call=call.stop == "tool_use"
            )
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
            with open_text(each) as file:
                yield str(each), file.read(MAX_SESSION_BYTES + 1)


def _each_call(calls: list[_Call], start_s: float) -> Iterator[tuple[float, _Call]]:
    for call in calls:
        yield start_s + call.t, call
        yield from _each_call(call.requests, start_s + call.t)
