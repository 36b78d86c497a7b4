"""Each run of a workflow is a DBOS workflow, so that it outlives its worker and only one worker drives it.

Every step is the same, "make the next move", and its checkpoint holds only ids. So a new release can take over any run,
and the ledger is the one place that holds what was said. A process can have one of these at a time.
"""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from datetime import UTC, datetime
from typing import Any

from dbos import DBOS, DBOSPortableJSONSerializer, SetWorkflowID

from memplane.agents.config import WorkflowsConfig
from memplane.agents.dbos_pollers import RecoveryQueue
from memplane.agents.runner import Runner
from memplane.agents.workflow import Owner
from memplane.storage.database import connect
from memplane.storage.postgres import taking_turns

FORMAT_VERSION = "1"  # By default DBOS hashes our code, and would strand every run at an upgrade.
MAX_THREADS = 8
KEPT_S = 24 * 3600
RUNS_PER_DELETE = 500
NOTIFICATION_POLL_S = 1.0  # We send none, so that thread only sleeps. Closing waits for it to wake.
_MIGRATION_LOCK = 0x64626F73


class DurableRuns:
    def __init__(self, config: WorkflowsConfig, worker: str, runner: Runner) -> None:
        """Call on the worker's event loop."""
        self._tasks: set[asyncio.Task[Any]] = set()
        self._is_closing = False

        @DBOS.workflow(name="run", max_recovery_attempts=None)
        async def run(tenant: str, workflow_id: str, number: int, uses_agents: bool) -> None:
            task = asyncio.current_task()
            owner = Owner(tenant, workflow_id)
            if self._is_closing or task is None:
                raise asyncio.CancelledError
            self._tasks.add(task)
            try:
                async with runner.slot(tenant) if uses_agents else nullcontext():
                    while await DBOS.run_step_async({"name": "advance"}, runner.advance, owner, number) is not None:
                        pass
            finally:
                self._tasks.discard(task)

        self._run = run
        self._engine = connect(
            config.database_target if config.database else config.state_dir / "dbos.db", config.connections_each
        )
        dbos = DBOS(
            config={
                "name": "memplane",
                "application_version": FORMAT_VERSION,
                "executor_id": worker,
                "system_database_url": self._engine.url.render_as_string(),
                "system_database_engine": self._engine,
                "serializer": DBOSPortableJSONSerializer(),
                "use_listen_notify": False,
                "notification_listener_polling_interval_sec": NOTIFICATION_POLL_S,
                "max_executor_threads": MAX_THREADS,
                "log_level": "ERROR",  # It warns of every run that a drain hands on.
            }
        )
        # DBOS guards its migrations with a lock of the session, which guards nothing behind a pooler.
        target = config.database_target
        with taking_turns(target, _MIGRATION_LOCK) if isinstance(target, str) else nullcontext():
            DBOS.launch()
        self._recovery = RecoveryQueue(dbos)

    async def start(self, owner: Owner, number: int, uses_agents: bool) -> None:
        """Starting a run again does nothing."""
        with SetWorkflowID(f"{owner.workflow_id}.{number}"):
            await DBOS.start_workflow_async(self._run, owner.tenant, owner.workflow_id, number, uses_agents)

    async def take_over(self, dead_worker: str) -> None:
        await DBOS.recover_workflows_async([dead_worker])
        self._recovery.wake()

    async def forget_old_runs(self) -> None:
        """The ledger has all that they did, and one that was started again would end at once."""
        before = datetime.fromtimestamp(time.time() - KEPT_S, UTC).isoformat()
        while runs := await DBOS.list_workflows_async(
            status=["SUCCESS", "ERROR"],
            completed_before=before,
            limit=RUNS_PER_DELETE,
            load_input=False,
            load_output=False,
        ):
            await DBOS.delete_workflows_async([run.workflow_id for run in runs])

    async def stop_runs(self) -> None:
        """They stay pending, for another worker."""
        self._is_closing = True
        tasks = list(self._tasks)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def close(self) -> None:
        # DBOS's threads may be waiting for this loop, and it has replaced the loop's executor with its own.
        loop = asyncio.get_running_loop()
        executor = ThreadPoolExecutor()
        await loop.run_in_executor(executor, self._recovery.close)
        await loop.run_in_executor(executor, lambda: DBOS.destroy(destroy_registry=True))
        loop.set_default_executor(executor)
        self._engine.dispose()
