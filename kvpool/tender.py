"""The thread that does a shard's chores."""

import logging
import threading
from collections.abc import Callable

logger = logging.getLogger(__name__)
RETRY_S = 0.25


class Tender:
    def __init__(self, tend: Callable[[], float]) -> None:
        """`tend` returns how many seconds may pass before its next call. `wake` brings that call forward."""
        self._tend = tend
        self._woken = threading.Event()
        self._is_closed = False
        self._thread = threading.Thread(target=self._run, name="memplane-tend", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def wake(self) -> None:
        self._woken.set()

    def close(self) -> None:
        self._is_closed = True
        self.wake()
        self._thread.join()

    def _run(self) -> None:
        while not self._is_closed:
            try:
                pause_s = self._tend()
            except Exception:
                logger.exception("The shard failed to tend its tiers.")
                pause_s = RETRY_S
            self._woken.wait(pause_s)
            self._woken.clear()
