"""The switch that takes the pool out of the path. It is kept in the database, so that it outlasts a restart.

While it is off, replicas load and store nothing, and their own caches begin afresh. Pins hold nothing, and a splice is
computed. It takes effect within two seconds; an ingress that does not answer just then follows within 15.
"""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

import sqlalchemy as sql

from memplane.cluster.serving.internal import IngressService
from memplane.cluster.serving.replica_set import ReplicaSet
from memplane.storage.capsule_tables import counters
from memplane.storage.database import OUTAGES, read_counter, upsert
from memplane.wire.members import Members

TELL_S = 2.0
REREAD_S = 15.0  # For an ingress that was away when it was turned.
_POOL_IS_OFF = "pool_is_off"


class PoolSwitch:
    def __init__(self, engine: sql.Engine, models: Sequence[ReplicaSet], ingresses: Members) -> None:
        self._engine = engine
        self._models = models
        self._ingresses = ingresses
        self._read()
        self._follower = asyncio.create_task(self._follow())

    async def turn(self, is_on: bool) -> None:
        """Returns once every ingress that answers has followed."""

        def write() -> None:
            with self._engine.begin() as db:
                upsert(db, counters, {"name": _POOL_IS_OFF, "value": int(not is_on)})

        await asyncio.to_thread(write)
        await self.read()
        await self._ingresses.ask_all(lambda each: each.call(IngressService.follow_pool_switch), TELL_S)

    async def read(self) -> None:
        with suppress(sql.exc.TimeoutError, *OUTAGES):
            await asyncio.to_thread(self._read)

    def _read(self) -> None:
        with self._engine.connect() as db:
            is_on = not read_counter(db, _POOL_IS_OFF)
        for model in self._models:
            model.uses_pool = is_on

    async def _follow(self) -> None:
        while True:
            await asyncio.sleep(REREAD_S)
            await self.read()
