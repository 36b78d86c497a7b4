import bz2
import gzip
import json
import lzma
import os
import subprocess
import tarfile
import threading
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from live_cluster import MEMPLANE

from memplane.benchmarks.data import BenchmarkError
from memplane.benchmarks.simulator import Optimum, replay
from memplane.benchmarks.traces import read_trace
from memplane.kvpool.policy.base import Lru
from memplane.kvpool.policy.lifetime import Lifetime

LINES = [
    {"timestamp": 1000 * number, "input_length": 512 * len(ids) - 9, "output_length": 7, "hash_ids": ids}
    for number, ids in enumerate([[1, 2], [3, 2], [4, 5], [1, 2, 6]])
]
TEXT = "".join(json.dumps(line) + "\n" for line in LINES)


def read(folder, content, name="trace.jsonl"):
    (folder / name).write_bytes(content)
    return read_trace(folder / name)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.jsonl", TEXT.replace("\n", "\r\n\r\n").upper().encode("utf-8-sig")),
        ("t.jsonl", "\n".join(reversed(TEXT.splitlines())).encode()),
        ("t.jsonl.gz", gzip.compress(TEXT.encode())),
        ("T.JSONL.XZ", lzma.compress(TEXT.encode())),
        ("t.bz2", bz2.compress(TEXT.encode())),
    ],
    ids=["windows", "out of order", "gz", "xz", "bz2"],
)
def test_a_trace_as_people_save_it_gives_the_same_hits(tmp_path, name, content):
    assert replay(read(tmp_path, content, name), Lru(), [4, 5, 6]) == [[0, 0, 0, 0], [0, 0, 0, 1], [0, 0, 0, 2]]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("{", "not JSON"),
        ("[1]", "not an object"),
        ("[" * 100_000, "nested too deeply"),
        (json.dumps(LINES[0] | {"hash_ids": ["a"]}), "hash_ids.0"),
        (json.dumps(LINES[0] | {"timestamp": float("nan")}), "timestamp"),
        ('{"timestamp": 1}', "input_length"),
    ],
    ids=range(6),
)
def test_a_malformed_line_is_refused_with_its_number(tmp_path, line, message):
    with pytest.raises(BenchmarkError, match=f"line 6: {message}"):
        read(tmp_path, f"{TEXT}\n{line}\n".encode())


def test_a_trace_may_come_through_a_pipe_and_a_bad_byte_is_placed(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_text, args=(TEXT * 100,)).start()
    assert len(read_trace(pipe)) == 400
    with pytest.raises(BenchmarkError, match="line 401: not UTF-8"):
        read(tmp_path, TEXT.encode() * 100 + b"\xff")


@given(st.sampled_from(["t", "t.gz", "t.xz", "t.bz2", "t.tar.xz"]), st.binary(max_size=9), st.integers(0, 200))
def test_any_file_is_a_trace_or_one_line(tmp_path_factory, name, noise, length):
    packed = {"gz": gzip, "xz": lzma, "bz2": bz2}.get(name.rpartition(".")[2])
    content = (packed.compress(TEXT.encode()) if packed else TEXT.encode())[:length] + noise
    try:
        assert read(tmp_path_factory.getbasetemp(), content, name)
    except BenchmarkError as error:
        assert name in str(error)


def test_sessions_share_no_blocks_and_their_sub_agents_count(tmp_path):
    ids = list(range(24))
    helper = {"t": 5, "type": "subagent", "requests": [{"t": 1, "out": 3, "hash_ids": ids[:8]}]}
    calls = [{"t": 0, "out": 3, "stop": "tool_use", "hash_ids": ids[:17]}, helper, {"t": 9, "out": 3, "hash_ids": ids}]
    (folder := tmp_path / "sessions").mkdir()
    for name in "ab":
        (folder / f"{name}.json").write_text(json.dumps({"block_size": 64, "requests": calls}, indent=1))
    with tarfile.open(tmp_path / "sessions.tar.xz", "w:xz") as archive:
        archive.add(folder, "traces")
    for path, count in [(folder, 2), (tmp_path / "sessions.tar.xz", 2), (folder / "a.json", 1)]:
        trace = read_trace(path)
        assert replay(trace, Lru(), [100]) == [[0, 1, 2] * count]
        assert [(round(time_s), turn.tool_call) for time_s, turn in trace[:3]] == [(0, True), (6, False), (9, False)]


def test_the_command_writes_its_figures_and_a_plot(tmp_path):
    (tmp_path / "t.jsonl").write_text(TEXT)
    command = [MEMPLANE, "bench", "policy", "--trace", "t.jsonl", "--capacity-blocks", "4", "--json", "out.json"]
    subprocess.run(command, cwd=tmp_path, check=True)
    figures = json.loads((tmp_path / "out.json").read_text())["figures"]
    assert (figures["lru"], figures["optimum"]) == (0, 2 / 9)
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_on_mooncakes_trace_the_baselines_match_an_independent_count():
    path = Path(os.environ.get("MEMPLANE_BENCH_DATA", "."), "mooncake/conversation_trace.jsonl")
    if not path.exists():
        pytest.skip("set MEMPLANE_BENCH_DATA to a folder with Mooncake's trace")
    trace = read_trace(path)
    total = sum(len(turn.keys) for _, turn in trace)
    lru, optimum, ours = (sum(replay(trace, each, [3655])[0]) / total for each in (Lru(), Optimum(trace), Lifetime()))
    assert (round(lru, 4), round(optimum, 4)) == (0.0793, 0.3142)
    assert ours > 0.134
