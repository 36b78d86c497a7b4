"""Runs the stages of `make test-gpu`, each in processes of its own, so that none can stop or outlast the rest."""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple
from xml.etree import ElementTree

import psutil

DEVICE_VARIABLE = "MEMPLANE_TEST_DEVICE"
STOP_S = 8.0
"""The most that it takes to end a stage."""
_POLL_PERIOD_S = 0.25

Result = Literal["passed", "failed", "skipped", "timed out"]


class Findings(NamedTuple):
    result: Result
    figures: Mapping[str, float] = {}
    notes: Sequence[str] = ()


class Stage(NamedTuple):
    name: str
    share_s: float
    """Of the whole deadline. A stage also gets what earlier ones have left of theirs."""
    command: Sequence[str]
    output: Path
    """The command writes it. Its log goes beside it."""
    read: Callable[[Path], Findings]

    @property
    def log(self) -> Path:
        return self.output.with_suffix(".log")


class Outcome(NamedTuple):
    stage: Stage
    findings: Findings
    duration_s: float


def tests_stage(name: str, share_s: float, folder: Path, *selection: str) -> Stage:
    """Of the selected tests, runs those that need a GPU: they are the ones that may skip."""
    output = folder / f"{name}.xml"
    command = [sys.executable, "-m", "pytest", "-m", "skipif", "-v", "-s", "--tb=short", "-p", "no:cacheprovider"]
    command += [f"--junitxml={output}", "-o", "junit_family=xunit1", *selection]
    return Stage(name, share_s, command, output, _read_tests)


def bench_stage(name: str, share_s: float, folder: Path, needed_figure: str, *arguments: str) -> Stage:
    def read(path: Path) -> Findings:
        found = json.loads(path.read_text())
        if needed_figure not in found["figures"]:
            return Findings("failed", found["figures"], [f"It did not measure {needed_figure}."])
        return Findings("passed", found["figures"], [found["method"]])

    output = folder / f"{name}.json"
    command = [sys.executable, "-P", "-c", "from memplane.cli.main import main; main()", "bench", *arguments]
    return Stage(name, share_s, [*command, f"--json={output}"], output, read)


def run_stages(stages: Sequence[Stage], deadline_s: float, variables: Mapping[str, str]) -> Iterator[Outcome]:
    """All have ended by `deadline_s`, on the monotonic clock."""
    for index, stage in enumerate(stages):
        began_s = time.monotonic()
        later_s = sum(each.share_s for each in stages[index + 1 :])
        status = _run(stage, deadline_s - later_s - STOP_S, variables)
        yield Outcome(stage, _judge(stage, status), time.monotonic() - began_s)


def _run(stage: Stage, deadline_s: float, variables: Mapping[str, str]) -> int | None:
    """Returns its exit status, or None if it ran out of time."""
    stage.output.unlink(missing_ok=True)
    environment = {**os.environ, "PYTHONUNBUFFERED": "1", **variables}
    with stage.log.open("wb") as log:
        process = subprocess.Popen(
            stage.command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
        )
    # Servers lead sessions of their own, and cannot be traced once their parent has died. So they are noted on the way.
    started = {psutil.Process(process.pid)}
    try:
        while time.monotonic() < deadline_s:
            with suppress(subprocess.TimeoutExpired):
                return process.wait(_POLL_PERIOD_S)
            started |= _descendants(process.pid)
        return None
    finally:
        started |= _descendants(process.pid)
        process.send_signal(signal.SIGINT)  # pytest then says where it was, and a benchmark stops its servers.
        with suppress(subprocess.TimeoutExpired):
            process.wait(STOP_S * 0.7)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        for each in started:
            with suppress(psutil.NoSuchProcess):
                each.kill()
        with suppress(subprocess.TimeoutExpired):  # One that is stuck in the driver cannot be killed.
            process.wait(STOP_S * 0.2)


def _descendants(pid: int) -> set[psutil.Process]:
    with suppress(psutil.NoSuchProcess):
        return set(psutil.Process(pid).children(recursive=True))
    return set()


def _judge(stage: Stage, status: int | None) -> Findings:
    try:
        findings = stage.read(stage.output)
    except (OSError, ValueError, ElementTree.ParseError):
        findings = Findings("failed", notes=["It left no results."])
    if status is None:
        return findings._replace(result="timed out")
    if status:
        return findings._replace(result="failed", notes=[f"It ended with status {status}.", *findings.notes])
    return findings


def _read_tests(path: Path) -> Findings:
    counts = dict.fromkeys(("passed", "failed", "skipped"), 0)
    figures: dict[str, float] = {}
    notes = []
    for case in ElementTree.parse(path).iterfind(".//testcase[@name]"):
        figures |= {each.attrib["name"]: float(each.attrib["value"]) for each in case.iter("property")}
        fault = next((each for each in case if each.tag in ("failure", "error", "skipped")), None)
        result = "passed" if fault is None else "skipped" if fault.tag == "skipped" else "failed"
        counts[result] += 1
        if fault is not None:
            first_line = fault.get("message", "").partition("\n")[0]
            notes.append(f"{case.get('name')} {result}: {first_line}")
    figures |= {f"tests_{name}": count for name, count in counts.items() if count}
    if counts["failed"] or not any(counts.values()):
        return Findings("failed", figures, notes)
    return Findings("skipped" if counts["skipped"] else "passed", figures, notes)
