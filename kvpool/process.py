"""A process of this node, told apart from a later one with the same pid."""

import os
from pathlib import Path
from typing import NamedTuple, Self


class Process(NamedTuple):
    pid: int
    start_tick: int

    @classmethod
    def current(cls) -> Self:
        return cls(os.getpid(), int(_stat(os.getpid())[19]))

    def is_alive(self) -> bool:
        """False only once none of its threads can run again. A stopped process is alive."""
        try:
            fields = _stat(self.pid)
        except (FileNotFoundError, ProcessLookupError):
            return False
        state = fields[0]
        num_threads = int(fields[17])
        start_tick = int(fields[19])
        return start_tick == self.start_tick and (state not in (b"Z", b"X") or num_threads > 1)


def _stat(pid: int) -> list[bytes]:
    # psutil's start times follow the wall clock, so a step of the clock would make a live writer look dead.
    return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
