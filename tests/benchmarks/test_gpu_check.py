"""The logic of `make test-gpu`, with stand-ins for its stages."""

import sys
import time
from pathlib import Path

import psutil
import pytest
from waiting import until

from memplane.benchmarks import gpu_check, gpu_stages
from memplane.benchmarks.gpu_report import describe_machine, redact

REPOSITORY = Path(__file__).parents[2]
CASES = """
import pytest
needs_gpu = pytest.mark.skipif(False, reason="")
@needs_gpu
def test_good(record_property): record_property("speed", 2.5)
@needs_gpu
def test_bad(): assert 1 == 2
@pytest.mark.skipif(True, reason="needs a GPU")
def test_skipped(): pass
def test_for_the_cpu(): assert False
"""
START_A_SERVER = """
import signal, subprocess, time
signal.signal(signal.SIGINT, signal.SIG_IGN)
print(subprocess.Popen(["sleep", "600"], start_new_session=True).pid)
time.sleep(600)
"""


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setattr(gpu_stages, "STOP_S", 0.1)
    monkeypatch.setattr(gpu_check, "describe_machine", lambda: {"GPUs and driver": "a stand-in"})


def script_stage(name, folder, script):
    stage = gpu_stages.bench_stage(name, 60, folder, "ratio")
    return stage._replace(command=[sys.executable, "-S", "-c", script, str(stage.output)])


def bench_that_finds(name, folder, figures):
    found = f"dict(figures={figures}, method='its method')"
    return script_stage(name, folder, f"import json, sys; json.dump({found}, open(sys.argv[1], 'w'))")


def check(stages, folder):
    has_passed = gpu_check.check(stages, time.monotonic() + 60 * len(stages), folder / "report.md", on_cpu=False)
    return has_passed, (folder / "report.md").read_text()


@pytest.mark.slow
def test_a_stage_passes_only_if_tests_ran_and_none_failed_or_skipped(tmp_path):
    (cases := tmp_path / "test_cases.py").write_text(CASES)
    chosen = {"one": "bad or good", "two": "skipped or good", "three": "none", "four": "good or cpu"}
    stages = [gpu_stages.tests_stage(name, 60, tmp_path, str(cases), "-k", words) for name, words in chosen.items()]
    has_passed, report = check(stages, tmp_path)
    assert not has_passed
    for words in ("one | failed", "two | skipped", "three | failed", "four | passed", "speed: 2.5", "assert 1 == 2"):
        assert words in report
    assert not check(stages[1:2], tmp_path)[0]


def test_the_run_goes_on_after_a_crash_and_reports_each_stage(tmp_path):
    crash = "import os; print('OSError: the cause', *range(200), 'last words', sep='\\n'); os._exit(9)"
    stages = [
        script_stage("crash", tmp_path, crash),
        bench_that_finds("no hits", tmp_path, {"other": 1}),
        bench_that_finds("good", tmp_path, {"ratio": 0.75}),
    ]
    stages[0].output.write_text('{"figures": {"ratio": 123}, "method": "from an earlier run"}')
    has_passed, report = check(stages, tmp_path)
    assert not has_passed
    for words in ("crash | failed", "the cause", "last words", "no hits | failed", "good | passed", "ratio: 0.75"):
        assert words in report
    assert "a stand-in" in report and "earlier run" not in report
    assert check(stages[2:], tmp_path)[0]


def test_a_stage_that_hangs_is_ended_with_its_servers_and_the_next_keeps_its_share(tmp_path, monkeypatch):
    stages = [script_stage("hang", tmp_path, START_A_SERVER), bench_that_finds("next", tmp_path, {"ratio": 1})]

    class Clock:
        """It jumps to the end of the first stage's share once the server has started."""

        @staticmethod
        def monotonic():
            return 60 * (stages[0].log.exists() and stages[0].log.read_text().endswith("\n"))

    monkeypatch.setattr(gpu_stages, "time", Clock)
    outcomes = list(gpu_stages.run_stages(stages, 120, {}))
    assert [each.findings.result for each in outcomes] == ["timed out", "passed"]

    def has_ended():
        try:
            return psutil.Process(int(stages[0].log.read_text())).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    until(has_ended)


def test_with_no_gpu_it_says_so_and_starts_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "No GPU is visible" in gpu_check.main([f"--folder={tmp_path}"])
    assert not list(tmp_path.iterdir())


def test_the_stages_fit_in_twenty_minutes_and_leave_out_no_test_that_needs_a_gpu(tmp_path):
    stages = gpu_check.plan(tmp_path, "model")
    assert sum(stage.share_s for stage in stages) <= gpu_check.DEADLINE_S < 20 * 60
    named = [word.partition("::") for stage in stages for word in stage.command if word.startswith("tests/")]
    for path, _, test in named:
        assert f"def {test.partition('[')[0]}" in (REPOSITORY / path).read_text()
    sources = {path: path.read_text() for path in REPOSITORY.glob("tests/**/test_*.py") if path != Path(__file__)}
    marked = {path for path, text in sources.items() if "needs_gpu" in text or "in_gpu_run" in text}
    assert marked == {REPOSITORY / path for path, _, _ in named}


def test_the_machine_is_described_with_its_driver(tmp_path, monkeypatch):
    (stand_in := tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho name, driver_version; echo Pretend, 580.1\n")
    stand_in.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    machine = describe_machine()
    assert "Pretend, 580.1" in machine["GPUs and driver"]
    assert "vllm 0." in machine["Versions"] and machine["Commit"].startswith("unknown")


def test_the_report_holds_no_secret(tmp_path, monkeypatch):
    monkeypatch.setenv("SOME_SERVICE_KEY", "sesame-from-a-variable")
    lines = [
        "x" * 290 + "sesame-from-a-variable",
        "Authorization: Bearer sesame.in.a.header",
        "{'hf_token': 'sesame-in-a-dict'}",
        "RAY_AUTH_TOKEN=sesame0123456789",
        "postgresql://me:sesame@localhost/db",
        "got hf_sesameABCDEFGHIJKLMNOPQRSTUVWXYZ",
        f"{Path.home()}/models",
    ]
    _, report = check([script_stage("leak", tmp_path, f"print(*{lines}, sep='\\n')")], tmp_path)
    assert "sesame" not in report
    assert "@localhost/db" in report and "~/models" in report
    harmless = "max_num_batched_tokens=16384000, tokenizer='/some/folder'"
    assert redact(harmless) == harmless
