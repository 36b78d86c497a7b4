"""`bench demo`: the whole of `memplane demo`, over the start of one plain `vllm serve`.

Both are child processes with the same model and engine options, and each has the machine to itself. `vllm serve` is
timed until /health answers. The demo is timed until its process has ended, so its stop counts too.

The models are downloaded first. Then `vllm serve` starts once untimed, so that neither side pays alone for reading the
libraries and the weights from disk, or for what vLLM and Numba compile on their first run.
"""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from memplane.benchmarks.data import BenchmarkError
from memplane.benchmarks.plain_vllm import vllm_servers
from memplane.benchmarks.result import Result, bars
from memplane.engine.config import ModelConfig
from memplane.engine.download import model_folder
from memplane.memory.config import DEFAULT_EMBEDDING_MODEL

_DEMO = (sys.executable, "-P", "-c", "from memplane.cli.main import main; main()", "demo")


class Phases(NamedTuple):
    """The demo prints nothing to standard output but its story."""

    start_s: float
    story_s: float
    stop_s: float


def measure(model: ModelConfig, progress: Callable[[str], None]) -> Result:
    model_folder(model.name)
    model_folder(DEFAULT_EMBEDDING_MODEL)
    progress("vllm serve: starting once, untimed")
    _time_vllm_start(model)
    progress("vllm serve: starting")
    vllm_start_s = _time_vllm_start(model)
    progress("memplane demo: running")
    phases = time_phases([*_DEMO, f"--model={model.name}"], progress)
    times_s = {"vllm_start_s": vllm_start_s, "demo_s": sum(phases)}
    times_s |= {f"demo_{name}": time_s for name, time_s in phases._asdict().items()}
    method = (
        f"{model.name}. The whole of `memplane demo`, from its launch until its process has ended, over the time from "
        "the launch of one `vllm serve` until /health answers. They run in turn, with the same engine options and all "
        "the cores. The downloads, and one earlier start of `vllm serve` that warms the caches of both, are not timed."
    )
    figures = {"demo_over_vllm_start": sum(phases) / vllm_start_s} | times_s
    return Result("demo", method, figures, bars(times_s, "Seconds"))


def time_phases(command: Sequence[str], progress: Callable[[str], None]) -> Phases:
    """Raises BenchmarkError if it fails, since a demo that ends early would seem quick."""
    printed_s = []
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        started_s = time.monotonic()
        with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log, text=True) as demo:
            try:
                for line in demo.stdout or ():
                    printed_s.append(time.monotonic())
                    progress(line.rstrip())
                demo.wait()
            finally:
                demo.terminate()
        ended_s = time.monotonic()
        if demo.returncode or not printed_s:
            log.seek(0)
            last_line = log.read().strip().rpartition("\n")[2]
            raise BenchmarkError(f"`memplane demo` failed. Its last line was: {last_line}")
    return Phases(printed_s[0] - started_s, printed_s[-1] - printed_s[0], ended_s - printed_s[-1])


def _time_vllm_start(model: ModelConfig) -> float:
    started_s = time.monotonic()
    with vllm_servers(model, 1, {}):
        return time.monotonic() - started_s
