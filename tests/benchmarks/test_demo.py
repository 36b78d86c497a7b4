"""The timing of `bench demo`, with a short script in the demo's place."""

import sys

import pytest

from memplane.benchmarks.data import BenchmarkError
from memplane.benchmarks.demo import time_phases


def test_the_time_runs_until_the_process_has_ended_and_not_just_its_story():
    lines = []
    script = "import os, time; print('The story', flush=True); os.close(1); time.sleep(0.2); os._exit(0)"
    assert sum(time_phases([sys.executable, "-c", script], lines.append)) >= 0.2
    assert lines == ["The story"]


def test_a_demo_that_fails_gives_no_figure():
    with pytest.raises(BenchmarkError, match="No room"):
        time_phases([sys.executable, "-c", "print('The story'); raise SystemExit('No room')"], print)
