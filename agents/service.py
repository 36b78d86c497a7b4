"""One worker: it takes submissions and decisions, runs workflows, and takes over from dead workers. It knows no Ray."""

import asyncio
import contextvars
import math
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from memplane.agents import sql_threads
from memplane.agents.authority.gate import Authorizer, Gate
from memplane.agents.authority.issuer import TokenIssuer
from memplane.agents.authority.oracle import PolicyOracle
from memplane.agents.authority.scope import Scope, fill_parameters
from memplane.agents.catalogue import templates_for
from memplane.agents.config import WorkflowsConfig
from memplane.agents.durable import DurableRuns
from memplane.agents.executor import Executor
from memplane.agents.kv_pins import PEOPLE, Keep, KvPins
from memplane.agents.ledger.approvals import Decision, decide
from memplane.agents.ledger.change import Ledger
from memplane.agents.ledger.effects import Effects
from memplane.agents.ledger.notices import Notices
from memplane.agents.ledger.reader import Authority, LedgerReader
from memplane.agents.ledger.worker_registry import WorkerRegistry
from memplane.agents.ledger.workflows import Workflows
from memplane.agents.roles.models import Chat, Models
from memplane.agents.runner import Runner
from memplane.agents.sweeper import Sweeper
from memplane.agents.tools.pins import ToolPins
from memplane.agents.tools.toolbox import Toolbox
from memplane.agents.webhook import ApprovalWebhook
from memplane.agents.workflow import Action, Call, EventPage, Owner, Submission, TemplateList, Workflow
from memplane.agents.workflow_memory import Recaller, WorkflowMemory
from memplane.storage.database import open_database
from memplane.storage.records import new_id
from memplane.wire.errors import ApiError

T = TypeVar("T")
ERASURE_POLL_S = 1.0  # An erasure cancels workflows from another process.
OTHER_WORKERS_POLL_S = 0.2


@dataclass(frozen=True)
class WorkerDependencies:
    """What a worker needs from the rest of the cluster."""

    issuer: TokenIssuer
    judge: PolicyOracle
    chat: Chat
    default_model: str
    recall: Recaller
    keep: Keep = lambda name, prompt, ttl_s: None
    node: str = "local"


class WorkflowService:
    """Its plain methods, and those of `reader` and `registry`, block on the database. Any thread may call them."""

    def __init__(self, config: WorkflowsConfig, around: WorkerDependencies) -> None:
        """Call on the event loop. Raises DatabaseError."""
        self._config = config
        self._issuer = around.issuer
        self._loop = asyncio.get_running_loop()
        self._changed: WeakValueDictionary[Owner, asyncio.Event] = WeakValueDictionary()
        self._tasks: set[asyncio.Task[None]] = set()
        self._closing = self._closed = False
        self._templates_for = cache(partial(templates_for, config))

        worker = new_id("worker")
        engine = open_database(config.database_target, config.connections_each)
        self._ledger = Ledger(engine, self._on_commit)
        self.reader = LedgerReader(engine)
        self._workflows = Workflows(self._ledger)
        self._webhook = ApprovalWebhook(config.approval_webhook, Notices(self._ledger))
        self._effects = Effects(self._ledger, config, worker, self._webhook.announce)
        toolbox = Toolbox(config, ToolPins(engine))
        gate = Gate(Authorizer(around.issuer, around.judge), self._effects, toolbox)
        self._runner = Runner(
            config=config,
            default_model=around.default_model,
            reader=self.reader,
            workflows=self._workflows,
            effects=self._effects,
            executor=Executor(around.issuer, gate, self.reader, self._effects),
            toolbox=toolbox,
            models=Models(around.chat, config.endpoints),
            kv_pins=KvPins(around.keep),
            workflow_memory=WorkflowMemory(self._ledger, around.recall),
        )
        self.registry = WorkerRegistry(engine, worker, around.node)
        self._durable = DurableRuns(config, worker, self._runner)
        self._sweeper = Sweeper(
            num_workers=config.workers,
            registry=self.registry,
            reader=self.reader,
            workflows=self._workflows,
            effects=self._effects,
            durable=self._durable,
            runner=self._runner,
            start_run=self._start,
            on_take_over=self._webhook.catch_up,
        )
        self._webhook.catch_up()
        self._spawn(self._sweeper.run())
        self._spawn(self._sweeper.keep_forgetting())

    async def submit(self, tenant: str, key_name: str | None, submission: Submission, key: str | None) -> Workflow:
        earlier = await sql_threads.read(self._workflows.replayed, tenant, key, submission)
        if earlier:
            return await sql_threads.read(self.reader.workflow, earlier)
        self._refuse_if_closing()
        if (template := self._config.templates.get(submission.template)) is None:
            known = list(self._config.templates)
            raise ApiError(400, f"There is no template '{submission.template}'. Use one of {known}, or configure it.")
        parameters = fill_parameters(template, submission.parameters)
        # The scope is signed here, before any model or tool has said a word.
        owner = Owner(tenant, new_id("wf"))
        expires_at = round(time.time()) + template.limits.time_s
        token = await self._issuer.task_token(owner, Scope(template, parameters).digest, expires_at)
        authority = Authority(submission.template, submission.task, parameters, token)

        def create() -> Workflow:
            # Read on the writer's thread, so that the reply shows it before its run has changed anything.
            return self.reader.workflow(self._workflows.create(owner, submission, authority, expires_at, key_name, key))

        return await sql_threads.write(create)

    async def add_action(self, owner: Owner, key_name: str | None, call: Call, key: str | None) -> Action:
        """Queue one more of the caller's actions, and wait until it is settled or awaits approval."""
        self._refuse_if_closing()
        action = await sql_threads.write(self._workflows.append, owner, call, key_name, key)
        if action.status == "pending":
            query = partial(self.reader.action, owner, action.id)
            action = await self.watch(owner, query, lambda action: action.status != "pending")
        # Its run would do so in a moment, but the caller may look sooner.
        await sql_threads.write(self._workflows.rest, owner)
        return action

    def templates(self, tenant: str) -> TemplateList:
        return self._templates_for(tenant)

    def decide(self, owner: Owner, action_id: str, key_name: str | None, decision: Decision) -> Action:
        row = self.reader.row(owner)
        action = decide(self._ledger, owner, action_id, key_name, decision)
        if row.status == "waiting":
            self._loop.call_soon_threadsafe(self._runner.kv_pins.note_wait, PEOPLE, time.time() - row.updated_at)
            self._loop.call_soon_threadsafe(self._runner.kv_pins.hold, owner.workflow_id, row.kv)
        return action

    def close_workflow(self, owner: Owner) -> Workflow:
        self._workflows.close(owner)
        return self.reader.workflow(owner)

    def cancel(self, owner: Owner) -> Workflow:
        self._workflows.end(owner, "cancelled")
        self._loop.call_soon_threadsafe(self._runner.interrupt, owner, self.reader.row(owner).kv)
        return self.reader.workflow(owner)

    async def rotate_key(self, revoke: bool) -> None:
        if not self._config.templates:
            raise ApiError(409, "There is no template, and so no key is in use.")
        await self._issuer.rotate(revoke)

    async def events(self, owner: Owner, after: int, wait_s: float) -> EventPage:
        """The events after that number. If there are none yet, waits this long for one."""
        query = partial(self.reader.events, owner, after)
        return await self.watch(owner, query, lambda page: bool(page.events) or page.ended, wait_s)

    async def watch(
        self, owner: Owner, query: Callable[[], T], is_awaited: Callable[[T], bool], wait_s: float = math.inf
    ) -> T:
        """Repeats the query after each change of the workflow, until its result is awaited or the time is up."""
        poll_s = OTHER_WORKERS_POLL_S if self._config.workers > 1 else ERASURE_POLL_S
        end_s = time.monotonic() + wait_s
        while True:
            # Taken before the query, so that a change that commits meanwhile is not missed.
            changed = self._changed.setdefault(owner, asyncio.Event())
            result = await sql_threads.read(query)
            left_s = end_s - time.monotonic()
            if is_awaited(result) or left_s <= 0:
                return result
            if self._closed:  # Or this wait would hold up the drain.
                self._refuse_if_closing()
            with suppress(TimeoutError):
                async with asyncio.timeout(min(poll_s, left_s)):
                    await changed.wait()

    async def close(self, grace_s: float) -> None:
        """Give the calls under way this long to end. Every workflow goes on under the next worker."""
        if self._closing:
            return
        self._closing = True
        tasks = list(self._tasks)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._durable.stop_runs()
        try:
            await self._runner.executor.close(grace_s)
        finally:
            self._closed = True
            for changed in list(self._changed.values()):
                changed.set()
            await self._webhook.close()
            await asyncio.gather(self._runner.toolbox.close(), self._runner.models.close(), self._durable.close())
            await sql_threads.write(self.registry.leave)
            self._ledger.engine.dispose()

    async def _start(self, owner: Owner, run: int) -> None:
        row = await sql_threads.read(self.reader.row, owner)
        await self._durable.start(owner, run, row.uses_agents)
        await sql_threads.write(self._workflows.note_started, owner, run)

    def _on_commit(self, owner: Owner, woken_run: int | None) -> None:
        self._loop.call_soon_threadsafe(self._on_change, owner, woken_run)

    def _on_change(self, owner: Owner, woken_run: int | None) -> None:
        self._sweeper.wake()
        if changed := self._changed.pop(owner, None):
            changed.set()
        if woken_run and not self._closing:  # If this is lost, a sweep starts the run.
            self._spawn(self._start(owner, woken_run))

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        # In a context of its own: DBOS and Serve each keep the current request in theirs.
        task = asyncio.create_task(work, context=contextvars.Context())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _refuse_if_closing(self) -> None:
        if self._closing:
            raise ApiError(503, "The cluster is stopping. Try again once it is back.")
