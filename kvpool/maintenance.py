"""The thread that does a shard's chores."""

import logging
import threading
from collections.abc import Callable

logger = logging.getLogger(__name__)
RETRY_S = 0.25


class MaintenanceThread:
    def __init__(self, maintain: Callable[[], float]) -> None:
        """`maintain` returns how many seconds may pass before its next call. `wake` brings that call forward."""
        self._maintain = maintain
        self._woken = threading.Event()
        self._is_closed = False
        self._thread = threading.Thread(target=self._run, name="memplane-maintain", daemon=True)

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
                pause_s = self._maintain()
            except Exception:
                logger.exception("The shard failed to maintain its tiers.")
                pause_s = RETRY_S
            self._woken.wait(pause_s)
            self._woken.clear()
