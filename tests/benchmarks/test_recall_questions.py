from collections import Counter

import pytest

from memplane.benchmarks.data import BenchmarkError
from memplane.benchmarks.memory import recall


def test_there_are_enough_questions_in_three_scripts_and_a_missing_manual_is_named(tmp_path, monkeypatch):
    questions = recall.load_questions()
    scripts = Counter(question.script for question in questions if question.answer)
    assert len(scripts) == 3 and scripts.total() >= 200
    assert all((question.part == "held_out") == (number % 3 == 0) for number, question in enumerate(questions, 1))
    monkeypatch.setenv("MEMPLANE_BENCH_DATA", str(tmp_path))
    with pytest.raises(BenchmarkError, match=r"package-json\.md is missing.*npm 11"):
        recall.find_manuals(questions)
