"""Replicas that share a GPU start one at a time.

vLLM measures what it uses as the fall in the whole device's free memory. Two engines that started together would each
count the other's weights as their own, and be left with no cache.
"""

import fcntl
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path


@contextmanager
def sole_starter(folder: Path, gpu_ids: Sequence[int | str]) -> Iterator[None]:
    """`folder` is local to the node. A process that dies loses its turn."""
    with ExitStack() as stack:
        for gpu in sorted(map(str, gpu_ids)):
            file = stack.enter_context((folder / f"memplane-gpu-{gpu}.lock").open("a"))
            fcntl.flock(file, fcntl.LOCK_EX)
            stack.callback(fcntl.flock, file, fcntl.LOCK_UN)  # A forked engine holds the file open too.
        yield
