import json
import os
import shutil
import subprocess

import pytest
from live_cluster import ENVIRONMENT, MEMPLANE
from tiny_models import SMALL

from memplane.benchmarks.longdoc import questions
from memplane.benchmarks.model_files import tokenizer_of


@pytest.fixture
def text_file(tmp_path):
    (path := tmp_path / "text.txt").write_text("".join(f"Line {n} tells of a road.\n" for n in range(4000)))
    return path


def test_questions_take_the_documents_in_turn_and_each_holds_its_answer_once(text_file):
    asked = questions(SMALL, text_file, [400, 800])
    assert [each.length for each in asked] == [400, 800] * 3
    assert len({each.prompt.rpartition("\n")[0] for each in asked}) == 2
    for length, prompt, answer in asked:
        assert prompt.count(f" is {answer}.") == 1
        assert length <= len(tokenizer_of(SMALL).encode(prompt).ids) < length + 100


@pytest.mark.slow
@pytest.mark.soak
def test_answers_from_exact_kv_equal_the_uncached_ones_under_eviction(tiny_model, text_file, tmp_path):
    config_file = shutil.copytree(tiny_model, tmp_path / "model") / "config.json"
    config_file.write_text(json.dumps(json.loads(config_file.read_text()) | {"max_position_embeddings": 4096}))
    command = [MEMPLANE, "bench", "longdoc", "--model", config_file.parent, "--prompts", text_file, "--json", "a.json"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | ENVIRONMENT, check=True, timeout=900)
    figures = json.loads((tmp_path / "a.json").read_text())["figures"]
    assert figures["exact_equals_uncached"] == 1
    assert figures["model_exact_reuse_disk"] > 0 and figures["model_int8_reuse_disk"] > 0
