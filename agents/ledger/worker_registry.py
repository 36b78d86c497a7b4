"""The workers. Each counts its heartbeats in the database, and watches the others' counts by its own clock."""

import itertools
import logging
import os
import threading
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sql

from memplane.storage.database import upsert
from memplane.storage.workflow_tables import workers

logger = logging.getLogger(__name__)
HEARTBEAT_S = 2.0
DEAD_AFTER_S = 8.0
FORGET_AFTER_S = 600.0

# Built once, since they run for as long as the worker does, and building one costs more than running it.
_OTHERS = workers.select().where(workers.c.id != sql.bindparam("me"))
_HEARTBEAT = workers.update().where(workers.c.id == sql.bindparam("me")).values(beats=sql.bindparam("count"))


@dataclass
class _LastHeartbeat:
    beats: int | None
    since_s: float
    reported_at_s: float | None = None
    """How long it had lasted when it was last reported."""


class WorkerRegistry:
    def __init__(self, engine: sql.Engine, worker: str, node: str) -> None:
        self._engine = engine
        self._me = {"id": worker, "node": node, "pid": os.getpid()}
        self._silences: dict[str, _LastHeartbeat] = {}
        self._beats = itertools.count()
        self._has_left = threading.Event()
        self._beat()
        # On a thread, so that a busy worker is not taken for a dead one.
        self._heartbeat = threading.Thread(target=self._keep_beating, name="memplane-heartbeat", daemon=True)
        self._heartbeat.start()

    def living(self) -> list[dict[str, Any]]:
        query = sql.select(*workers.c["id", "node", "pid"]).where(workers.c.beats.is_not(None))
        with self._engine.connect() as db:
            return [row._asdict() for row in db.execute(query.order_by(workers.c.id))]

    @property
    def has_peers(self) -> bool:
        """Whether `find_dead` last saw another worker that it has not given up."""
        return any(silence.reported_at_s is None for silence in self._silences.values())

    def find_dead(self, now_s: float) -> list[str]:
        """Each is named again at growing intervals, since a frozen one may wake, begin something and then die."""
        with self._engine.connect() as db:
            rows = db.execute(_OTHERS, {"me": self._me["id"]}).all()
        known = self._silences
        self._silences = {}
        dead = []
        for row in rows:
            silence = known.get(row.id)
            if silence is None or row.beats not in (None, silence.beats):
                silence = _LastHeartbeat(row.beats, now_s)
            self._silences[row.id] = silence
            silent_s = now_s - silence.since_s
            if silence.reported_at_s is None:
                is_due = row.beats is None or silent_s >= DEAD_AFTER_S
            else:
                is_due = silent_s >= 2 * silence.reported_at_s + DEAD_AFTER_S
            if is_due:
                silence.reported_at_s = silent_s
                dead.append(row.id)
                self._strike(row.id, row.beats, forget=silent_s > FORGET_AFTER_S)
        return dead

    def leave(self) -> None:
        """The others, or a successor, take over at once."""
        self._has_left.set()
        self._heartbeat.join()
        with self._engine.begin() as db:
            db.execute(workers.update().filter_by(id=self._me["id"]).values(beats=None))

    def _strike(self, worker: str, beats: int | None, *, forget: bool) -> None:
        statement = workers.delete() if forget else workers.update().values(beats=None)
        with self._engine.begin() as db:
            db.execute(statement.where(workers.c.id == worker, workers.c.beats == beats))

    def _beat(self) -> None:
        with self._engine.begin() as db:
            count = next(self._beats)
            if not db.execute(_HEARTBEAT, {"me": self._me["id"], "count": count}).rowcount:
                upsert(db, workers, self._me | {"beats": count})

    def _keep_beating(self) -> None:
        while not self._has_left.wait(HEARTBEAT_S):
            try:
                self._beat()
            except sql.exc.SQLAlchemyError as error:
                logger.warning("A heartbeat was lost: %s", error)
