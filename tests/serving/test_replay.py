"""`memplane bench replay --url`, on real engines."""

import json

import pyarrow.parquet as pq
from chats import save_chats


def test_a_replay_reaches_the_ceiling_and_its_rows_agree_with_the_servers_account(cluster, tmp_path):
    trace, out = save_chats(tmp_path / "chats.jsonl", 2, 3), tmp_path / "out.json"
    options = f"--url {cluster.url}/v1 --model tiny --context 800 --trace {trace} --json {out}"
    assert (done := cluster.command("bench", "replay", *options.split())).returncode == 0, done.stderr
    result = json.loads(out.read_text())
    figures = result["figures"]
    assert (figures["requests"], figures["failed"]) == (6, 0)
    assert figures["length_scale"] < 1 and "LENGTHS ARE SCALED" in result["method"]
    assert 0.8 < figures["reuse_over_ceiling"] < 1.1
    rows = pq.read_table(out.with_suffix(".parquet")).to_pylist()
    assert [row["phase"] for row in rows] == ["replay"] * 6 + ["resume"] * 2
    for row in rows:
        assert 0 < row["first_token_s"] <= row["total_s"] and row["prompt_tokens"] + row["output_tokens"] <= 800
        assert row["cached_tokens"] == sum(row["reused"].values())
