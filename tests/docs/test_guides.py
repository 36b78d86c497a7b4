"""The guides that need one plain server. The first starts it, since a start takes longer than all their steps."""

import re
from ast import literal_eval
from pathlib import Path

import pytest
from guide import GUIDES, ONE_AT_A_TIME, Reader, Substitution, code_blocks
from tiny_models import SMALL

ON_A_CPU = (
    Substitution(old="Qwen/Qwen3-4B-Instruct-2507", new=SMALL, why="There is no GPU."),
    Substitution(
        old="{max_model_len: 8192}",
        new="{max_model_len: 4096, dtype: float32, kv_cache_memory_bytes: 256M}",
        why="A CPU needs these.",
    ),
    Substitution(old="capacity: 20GiB", new="capacity: 2GiB", why="The disk may be small."),
)


def test_every_guide_with_commands_is_followed_by_a_test():
    sources = "".join(path.read_text() for path in Path(__file__).parents[1].rglob("*.py"))
    followed = set(re.findall(r'\.follow\(\s*"([\w-]+\.md)"', sources))
    assert {path.name for path in GUIDES.glob("*.md") if code_blocks(path.name, "console")} == followed


@pytest.fixture(scope="module")
def first_guide(tmp_path_factory):
    with Reader(tmp_path_factory.mktemp("gpu")) as reader:
        yield reader.follow("gpu.md", *ON_A_CPU)


@pytest.fixture
def reader(first_guide, tmp_path):
    """In another terminal."""
    with Reader(tmp_path) as reader:
        yield reader


def reuse_of(output):
    """The reused tokens and the prompt's tokens, for each request that the output tells of."""
    return [(int(reused), int(total)) for reused, total in re.findall(r"(\d+) of (\d+) prompt tokens", output)]


@pytest.mark.slow
@ONE_AT_A_TIME
class TestOnOneServer:
    def test_gpu(self, first_guide):
        lines = first_guide.outputs("python reuse.py")[0].splitlines()
        first, second = (literal_eval(line.partition("reused: ")[2]) for line in lines)
        assert sum(first.values()) == 0
        assert second["dram"] > 0.9 * int(lines[1].split()[0])

    def test_agent(self, reader):
        (_, first_tokens), (reused, _) = reuse_of(reader.follow("agent.md").outputs("memplane chat")[0])
        assert reused >= first_tokens - 32 > 0

    def test_slow_request(self, reader):
        """The guide's 52 prices put the clock inside one chunk, so the reason is the same at any time of day."""
        slow, fixed = reader.follow("slow-request.md").outputs("memplane requests show")
        ((reused, total),) = reuse_of(slow)
        assert reused < 0.1 * total
        ((reused, total),) = reuse_of(fixed)
        assert reused > 0.8 * total

    def test_memory(self, reader):
        reader.follow("memory.md")
