"""Takes submissions and runs them: with the agents, or from the caller's own actions. It knows nothing of Ray."""

import asyncio
import fcntl
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from memplane.agents.config import WorkflowsConfig
from memplane.agents.conversation import Conversation, WorkflowFailure
from memplane.agents.gate import Gate
from memplane.agents.ledger import Authority, Ledger, Outcome, new_id
from memplane.agents.oracle import Oracle
from memplane.agents.pipeline import SYSTEM, Pipeline
from memplane.agents.scope import Scope, fill_parameters
from memplane.agents.tokens import Issuer, Owner, TokenError
from memplane.agents.tools import Toolbox, ToolUnavailable
from memplane.agents.workflow import Action, Call, EventPage, Refusal, Submission, Workflow
from memplane.memory.database import DatabaseError, open_database

Chat = Callable[[str, dict[str, Any]], Awaitable[dict[str, Any]]]
"""Takes a tenant and a chat-completions body, and returns the reply."""

logger = logging.getLogger(__name__)
MAX_PIPELINES = 32
MAX_ACTIVE_PER_TENANT = 1000


class WorkflowService:
    def __init__(self, config: WorkflowsConfig, state_dir: Path, default_model: str, chat: Chat) -> None:
        """Take over the state folder, or raise a Refusal. Tool servers start on first use."""
        self._config, self._default_model, self._chat = config, default_model, chat
        self._changed: WeakValueDictionary[Owner, asyncio.Event] = WeakValueDictionary()
        self._runs: dict[Owner, asyncio.Task[None]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._pipeline_slots = asyncio.Semaphore(MAX_PIPELINES)
        self._closing = self._closed = False
        with ExitStack() as resources:
            try:
                state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
                lock = resources.enter_context((state_dir / "workflows.lock").open("w"))
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                engine = open_database(state_dir / "memplane.db")
                resources.callback(engine.dispose)
                self._issuer = Issuer.load(state_dir / "signing-key.pem")
            except BlockingIOError:
                raise Refusal(503, f"Another memplane uses {state_dir}. Stop it, or set another state_dir.") from None
            except OSError as error:
                raise Refusal(503, f"{state_dir} cannot be used: {error.strerror}. Set another state_dir.") from None
            except (DatabaseError, TokenError) as error:
                raise Refusal(503, str(error)) from None
            self.ledger = Ledger(engine, self._wake)
            self.ledger.fail_interrupted("The worker restarted")
            self._resources = resources.pop_all()
        self.toolbox = Toolbox(config, state_dir / "logs")
        self._gate = Gate(self._issuer.public_key, Oracle(config, self.ledger), self.ledger, self.toolbox)

    def submit(self, tenant: str, key_name: str | None, submission: Submission, key: str | None) -> Workflow:
        if key is not None and (earlier := self.ledger.replayed(tenant, key, submission)):
            return self.ledger.workflow(earlier)
        self._refuse_if_closing()
        template = self._config.templates.get(submission.template)
        if template is None:
            known = list(self._config.templates)
            raise Refusal(400, f"There is no template '{submission.template}'. Use one of {known}, or configure it.")
        parameters = fill_parameters(template, submission.parameters)
        if Counter(owner.tenant for owner in self._runs)[tenant] >= MAX_ACTIVE_PER_TENANT:
            raise Refusal(429, f"{MAX_ACTIVE_PER_TENANT} of your workflows are queued or running. Try again later.")
        # The scope is signed here, before any model or tool has said a word.
        owner, scope = Owner(tenant, new_id("wf")), Scope(template, parameters)
        authority = Authority(submission.template, parameters, self._issuer.task_token(owner, scope.digest))
        self.ledger.create(owner, key_name, key, submission, authority)
        if submission.uses_agents:
            model = template.model or self._default_model
            self._start(owner, partial(self._run_agents, owner, scope, model, submission.task, parameters))
        else:
            self._start(owner, partial(self._run_actions, owner))
        return self.ledger.workflow(owner)

    async def add_action(self, owner: Owner, call: Call, key: str | None) -> Action:
        """Queue one more of the caller's actions, and wait for its outcome."""
        self._refuse_if_closing()
        action = self.ledger.append(owner, call, key)
        if action.status == "pending":
            self._start(owner, partial(self._run_actions, owner))
        while (action := self.ledger.action(owner, action.id)).status == "pending":
            await self._next_change(owner)
        return action

    def close_workflow(self, owner: Owner) -> Workflow:
        if self.ledger.close(owner) and owner not in self._runs:
            self.ledger.rest(owner)
        return self.ledger.workflow(owner)

    def cancel(self, owner: Owner) -> Workflow:
        self.ledger.set_status(owner, "cancelled")
        if run := self._runs.pop(owner, None):
            run.cancel()
        return self.ledger.workflow(owner)

    async def events(self, owner: Owner, after: int, wait_s: float) -> EventPage:
        """The events after that number. If there are none yet, waits this long for one."""
        with suppress(TimeoutError):
            async with asyncio.timeout(wait_s):
                while not (page := self.ledger.events(owner, after)).events and not page.ended:
                    if self._closed:  # Or this stream would hold up the drain.
                        self._refuse_if_closing()
                    await self._next_change(owner)
        return page

    async def close(self, grace_s: float) -> None:
        self._closing = True
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=grace_s)
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self.ledger.fail_interrupted("The cluster stopped")
        self._closed = True
        for owner in list(self._changed):
            self._wake(owner)
        await self.toolbox.close()
        self._resources.close()

    async def _run_agents(self, owner: Owner, scope: Scope, model: str, task: str, parameters: dict[str, Any]) -> None:
        def reject(call: Call, reason: str) -> None:
            self.ledger.refuse(owner, self.ledger.propose(owner, call).id, Outcome("denied", reason), "validator")

        async with self._pipeline_slots:
            self.ledger.set_status(owner, "running")
            pipeline = Pipeline(
                conversation=Conversation(
                    SYSTEM,
                    complete=lambda body: self._chat(owner.tenant, {"model": model, **body}),
                    on_step=partial(self.ledger.add_step, owner),
                ),
                scope=scope,
                tools={tool: await self.toolbox.describe(tool) for tool in scope.rules},
                is_read_only=self._config.is_read_only,
                results=partial(self.ledger.results, owner),
                act=lambda call: self._act(owner, self.ledger.propose(owner, call).id),
                reject=reject,
            )
            self.ledger.set_status(owner, "succeeded", result=await pipeline.run(task, parameters))

    async def _run_actions(self, owner: Owner) -> None:
        self.ledger.set_status(owner, "running")
        while action_id := self.ledger.next_pending(owner):
            await self._act(owner, action_id)
        self.ledger.rest(owner)

    async def _act(self, owner: Owner, action_id: str) -> Action:
        # Shielded: a cancel stops the workflow, but a call that was sent still has its outcome recorded.
        await asyncio.shield(self._spawn(self._pass_gate(owner, action_id)))
        return self.ledger.action(owner, action_id)

    async def _pass_gate(self, owner: Owner, action_id: str) -> None:
        try:
            permit = self._issuer.permit(
                self.ledger.authority(owner).token, owner, self.ledger.action(owner, action_id)
            )
        except TokenError as error:
            self.ledger.refuse(owner, action_id, Outcome("denied", str(error)), "token")
        else:
            await self._gate.execute(permit, owner, action_id)

    def _start(self, owner: Owner, work: Callable[[], Awaitable[None]]) -> None:
        """Run the work, unless the workflow is running already."""

        async def run() -> None:
            try:
                await work()
            except (WorkflowFailure, ToolUnavailable) as failure:
                self.ledger.set_status(owner, "failed", error=str(failure))
            except Exception as error:
                logger.exception("The workflow %s crashed", owner.workflow_id)
                message = f"An internal error stopped it ({type(error).__name__}). See the worker's log."
                self.ledger.set_status(owner, "failed", error=message)
            finally:
                self._runs.pop(owner, None)

        if owner not in self._runs:
            self._runs[owner] = self._spawn(run())

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _next_change(self, owner: Owner) -> None:
        await self._changed.setdefault(owner, asyncio.Event()).wait()

    def _wake(self, owner: Owner) -> None:
        if changed := self._changed.pop(owner, None):
            changed.set()

    def _refuse_if_closing(self) -> None:
        if self._closing:
            raise Refusal(503, "The cluster is stopping. Try again once it is back.")
