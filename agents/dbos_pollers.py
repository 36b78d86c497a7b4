"""Replaces DBOS's pollers, which query the database several times a second and have no setting that slows them.

They serve queues, schedules, delays and timeouts. We use only the internal queue, through which a run is recovered.
This is the one file that reaches into DBOS's internals.
"""

import threading

from dbos import DBOS
from dbos._queue import queue_worker_thread

RETRY_S = 10.0  # For a poll that met an outage, or another worker's lock.


class RecoveryQueue:
    """Starts the runs that have been taken over. It polls when it is woken, and otherwise seldom."""

    def __init__(self, dbos: DBOS) -> None:
        """Stops the pollers of a DBOS that has been launched."""
        dbos._background_jobs_stop_event.set()
        for stop in dbos.background_thread_stop_events:
            stop.set()
        queue = dbos._registry.get_internal_queue()
        queue._polling_interval_sec = RETRY_S
        self._stop = threading.Event()
        self._wake = threading.Event()
        arguments = (self._stop, dbos, queue, self._wake)
        self._thread = threading.Thread(
            target=queue_worker_thread, args=arguments, name="memplane-recovery", daemon=True
        )
        self._thread.start()

    def wake(self) -> None:
        self._wake.set()

    def close(self) -> None:
        """Blocks until a poll under way has ended, or for RETRY_S if the database is away."""
        self._stop.set()
        self._wake.set()
        self._thread.join(RETRY_S)
