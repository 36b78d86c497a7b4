import pytest

from memplane.benchmarks.data import BenchmarkError, published_file, read_text

LINES = '{"messages": [{"role": "user", "content": "one"}]}\n{"text": "two"}\n'


@pytest.mark.parametrize(
    "content",
    [LINES.encode(), LINES.encode("utf-8-sig"), LINES.replace("\n", "\r\n\r\n").replace("text", "Text").encode()],
)
def test_the_messages_of_a_json_lines_file_are_read_however_it_was_saved(tmp_path, content):
    (path := tmp_path / "prompts.JSONL").write_bytes(content)
    assert read_text(path) == "one\ntwo"


def test_a_bad_line_is_named(tmp_path):
    (path := tmp_path / "prompts.jsonl").write_text(LINES + "{")
    with pytest.raises(BenchmarkError, match="line 3"):
        read_text(path)


def test_missing_data_says_where_it_is_published(tmp_path, monkeypatch):
    monkeypatch.setenv("MEMPLANE_BENCH_DATA", str(tmp_path))
    with pytest.raises(BenchmarkError, match="published at its home"):
        published_file("a/b.jsonl", "its home")
