"""A stand-in for a GPU's streams and for the threads that drive its copies. Nothing runs until a seed says so.

It keeps only what CUDA promises: a stream runs in order, and a copy begins after the event that it waits for.
"""

import random
from collections import deque
from concurrent.futures import Future
from typing import NamedTuple


class Event(NamedTuple):
    num_queued: int
    """On the engine's stream, when it was recorded."""


class PretendThreads:
    """In place of a ThreadPoolExecutor."""

    def __init__(self, num_threads):
        self.num_threads = num_threads
        self.jobs = []

    def submit(self, function, *arguments):
        self.jobs.append((future := Future(), function, arguments))
        return future

    def run(self, index):
        future, function, arguments = self.jobs.pop(index)
        try:
            future.set_result(function(*arguments))
        except Exception as error:  # noqa: BLE001
            future.set_exception(error)

    def shutdown(self, cancel_futures):
        self.jobs.clear()


class PretendGpu:
    def __init__(self):
        self._stream = deque()
        self._num_done = 0
        self._threads = []
        self.after_job = lambda: None
        self.be_steady()

    def be_steady(self):
        """Then a copy takes as long as the first piece of the engine's work that it can run beside."""
        self.rng = random.Random(0)
        self.is_steady = True

    def be_erratic(self, seed):
        """Each stream gets a pace of its own, from prompt to very late."""
        self.rng = random.Random(seed)
        self.is_steady = False
        self._stream_pace = self.rng.choice([0, 0, 0.3])
        self._paces = [self.rng.choice([0.03, 0.2, 0.9]) for _ in self._threads]

    def new_threads(self, num_threads, name):
        self._threads.append(PretendThreads(num_threads))
        return self._threads[-1]

    def queue(self, work, *arguments):
        self._stream.append((work, arguments))

    def record(self):
        return Event(self._num_done + len(self._stream))

    def wait_for(self, event):
        """As a copy's stream does."""
        while event is not None and self._num_done < event.num_queued:
            self._advance()

    def synchronize(self, event):
        """As the engine's thread does. The copies go on meanwhile."""
        while self._num_done < event.num_queued:
            self._run_ready_jobs() if self.is_steady else self.drift()
            self.wait_for(Event(min(self._num_done + 1, event.num_queued)))

    def drift(self):
        """A moment passes."""
        if self.is_steady:
            return
        while self._stream and self.rng.random() < self._stream_pace:
            self._advance()
        for threads, pace in zip(self._threads, self._paces, strict=True):
            while threads.jobs and self.rng.random() < pace:
                self._run(threads, self.rng.randrange(min(len(threads.jobs), threads.num_threads)))

    def idle(self):
        """The engine had nothing to run."""
        if self.is_steady:
            self.synchronize(self.record())
            self._run_ready_jobs()
        elif busy := [threads for threads in self._threads if threads.jobs]:
            self._run(self.rng.choice(busy), 0)

    def _advance(self):
        work, arguments = self._stream.popleft()
        self._num_done += 1
        work(*arguments)

    def _run(self, threads, index):
        threads.run(index)
        self.after_job()

    def _run_ready_jobs(self):
        for threads in self._threads:
            while threads.jobs and not any(self._is_to_come(each) for each in threads.jobs[0][2]):
                self._run(threads, 0)

    def _is_to_come(self, argument):
        return isinstance(argument, Event) and argument.num_queued > self._num_done


class PretendCopier:
    """A copier of host memory that obeys the pretend GPU's events."""

    def __init__(self, gpu, copier):
        self._gpu = gpu
        self._copier = copier
        self.fence = gpu.record

    def __getattr__(self, name):
        return getattr(self._copier, name)

    def load(self, slab, offsets, block_ids, after):
        self._gpu.wait_for(after)
        self._copier.load(slab, offsets, block_ids, None)

    def store(self, slab, offsets, block_ids, after):
        self._gpu.wait_for(after)
        self._copier.store(slab, offsets, block_ids, None)
