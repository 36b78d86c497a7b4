"""The CPU time and memory of servers' process trees, as the kernel counts them."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from memplane.benchmarks.server_process import ServerProcess

ENGINE_TITLE = "EngineCore"
"""vLLM puts this in the title of the process that schedules and runs the model."""


class CpuTime(NamedTuple):
    engine_s: float
    other_s: float


class CpuMeter:
    """Counts from when it is made."""

    def __init__(self, servers: Sequence[ServerProcess]) -> None:
        self._servers = servers
        self._before_s = self._totals_s()

    def read(self) -> CpuTime:
        engine_s = 0.0
        other_s = 0.0
        for process, total_s in self._totals_s().items():
            used_s = total_s - self._before_s.get(process, 0)
            if _is_engine(process):
                engine_s += used_s
            else:
                other_s += used_s
        return CpuTime(engine_s, other_s)

    def _totals_s(self) -> dict[psutil.Process, float]:
        totals_s = {}
        for process in _processes(self._servers):
            with suppress(psutil.NoSuchProcess):
                times = process.cpu_times()
                totals_s[process] = times.user + times.system
        return totals_s


def anonymous_bytes(servers: Sequence[ServerProcess]) -> int:
    """Memory that is neither a file's nor shared memory, such as the pool. A page that forks share counts once."""
    total_kib = 0
    for process in _processes(servers):
        with suppress(FileNotFoundError, ProcessLookupError):
            rollup = Path(f"/proc/{process.pid}/smaps_rollup").read_text()  # psutil does not give this field.
            total_kib += sum(map(int, re.findall(r"Pss_Anon:\s*(\d+)", rollup)))
    return total_kib << 10


def _processes(servers: Sequence[ServerProcess]) -> Iterator[psutil.Process]:
    for server in servers:
        yield from server.processes()


def _is_engine(process: psutil.Process) -> bool:
    try:
        return any(ENGINE_TITLE in title for title in process.cmdline()[:1])
    except psutil.NoSuchProcess:
        return False
