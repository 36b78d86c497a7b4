"""Moves a workflow on by one step: the agents' next moves, or the caller's next action."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

from memplane.agents import sql_threads
from memplane.agents.authority.scope import Denial, rebuild_scope
from memplane.agents.authority.tokens import signed_scope
from memplane.agents.config import WorkflowsConfig
from memplane.agents.executor import Executor
from memplane.agents.kv_pins import PEOPLE, KvPins
from memplane.agents.ledger.effects import Effects
from memplane.agents.ledger.reader import LedgerReader
from memplane.agents.ledger.workflows import Workflows
from memplane.agents.roles.models import Models
from memplane.agents.roles.moves import Act, Ask, Finish, Move, WorkflowFailure
from memplane.agents.roles.pipeline import WorkflowState, next_moves
from memplane.agents.tools.server import ToolUnavailable
from memplane.agents.tools.toolbox import Toolbox
from memplane.agents.workflow import ENDED, Owner
from memplane.agents.workflow_memory import RecalledCapsules, WorkflowMemory
from memplane.storage.database import OUTAGE_PAUSE_S, OUTAGES, Row

logger = logging.getLogger(__name__)
MAX_PIPELINES = 32
_OUTAGES = (*OUTAGES, ConnectionError)


@dataclass(repr=False)
class Runner:
    config: WorkflowsConfig
    default_model: str
    reader: LedgerReader
    workflows: Workflows
    effects: Effects
    executor: Executor
    toolbox: Toolbox
    models: Models
    kv_pins: KvPins
    workflow_memory: WorkflowMemory
    _slots: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(MAX_PIPELINES))
    _turns: dict[str, asyncio.Lock] = field(default_factory=lambda: defaultdict(asyncio.Lock))
    _steps: dict[asyncio.Task[list[str] | None], Owner] = field(default_factory=dict)

    @asynccontextmanager
    async def slot(self, tenant: str) -> AsyncIterator[None]:
        """Agents run a few workflows at a time, so that those keep their KV in the engines. Tenants take turns."""
        async with self._turns[tenant]:
            await self._slots.acquire()
        try:
            yield
        finally:
            self._slots.release()

    async def advance(self, owner: Owner, run: int) -> list[str] | None:
        """Returns the places of the moves that it made, or None once the run is over. It outlasts an outage."""
        while True:
            step = asyncio.create_task(self._step_or_fail(owner, run))
            self._steps[step] = owner
            try:
                await asyncio.wait([step])
                return None if step.cancelled() else step.result()
            except _OUTAGES as error:
                logger.warning("The workflow %s waits for the database or the issuer: %s", owner.workflow_id, error)
                await asyncio.sleep(OUTAGE_PAUSE_S)
            finally:
                step.cancel()
                del self._steps[step]
                await asyncio.gather(step, return_exceptions=True)  # It may be in mid-transaction.

    def interrupt(self, owner: Owner, kv: Mapping[str, Any] | None) -> None:
        """For a workflow that has ended. One that another worker runs stops at its next step."""
        for step in [step for step, its_owner in self._steps.items() if its_owner == owner]:
            step.cancel()
        self.kv_pins.release(owner.workflow_id, kv)

    async def _step_or_fail(self, owner: Owner, run: int) -> list[str] | None:
        try:
            return await self._step(owner, run)
        except _OUTAGES:
            raise
        except (WorkflowFailure, ToolUnavailable, Denial) as failure:
            message = str(failure)
        except Exception as error:
            logger.exception("The workflow %s crashed", owner.workflow_id)
            message = f"An internal error stopped it ({type(error).__name__}). See the worker's log."
        await sql_threads.write(self.workflows.end, owner, "failed", error=message)
        row = await sql_threads.read(self.reader.row, owner)
        self.kv_pins.release(owner.workflow_id, row.kv)
        return None

    async def _step(self, owner: Owner, run: int) -> list[str] | None:
        row = await sql_threads.read(self.reader.row, owner)
        if row.status in (*ENDED, "waiting") or row.num_runs != run:
            return None
        if (template := self.config.templates.get(row.template)) is None:
            raise WorkflowFailure(f"The template '{row.template}' is gone from the configuration.")
        if row.status == "queued":
            await sql_threads.write(self.workflows.begin, owner)
        if not row.uses_agents:
            action = await sql_threads.read(self.reader.next_action, owner)
            if action:
                await self.executor.execute(owner, row.token, action)
                return [action.id]
        else:
            memory = await sql_threads.read(self.workflow_memory.load, owner, row, template)
            if memory is None:
                return await self._read_memory(owner, row)
            state = await self._state(owner, row, memory)
            moves = next_moves(state)
            if moves:
                return await self._make_moves(owner, row, state, moves, memory)
        if not await sql_threads.write(self.workflows.rest, owner):
            return []
        self.kv_pins.hold(owner.workflow_id, row.kv, PEOPLE)
        return None

    async def _make_moves(
        self, owner: Owner, row: Row, state: WorkflowState, moves: list[Move], memory: RecalledCapsules
    ) -> list[str] | None:
        if isinstance(moves[0], Finish):
            return await self._finish(owner, row, state, moves[0])
        _check_limits(state, sum(isinstance(move, Ask) for move in moves))
        # Each move ends before the step does, whichever of them fails.
        making = (self._make(owner, row, move, memory) for move in moves)
        for outcome in await asyncio.gather(*making, return_exceptions=True):
            if isinstance(outcome, WorkflowFailure):
                # The cluster refuses a prompt that quotes a corrected capsule.
                still_valid = await sql_threads.read(self.workflow_memory.load, owner, row, state.template)
                if still_valid is None:
                    return []
            if isinstance(outcome, BaseException):
                raise outcome
        return [move.place for move in moves if not isinstance(move, Finish)]

    async def _read_memory(self, owner: Owner, row: Row) -> list[str]:
        """The agents begin again only once they can be told what became of every earlier call."""
        actions = await sql_threads.read(self.reader.placed_actions, owner) if row.memory else {}
        pending = {place: action for place, action in actions.items() if action.status == "pending"}
        for action in pending.values():
            await self.executor.execute(owner, row.token, action)
        if not pending:
            await self.workflow_memory.renew(owner, row, self.config.templates[row.template])
        return list(pending)

    async def _finish(self, owner: Owner, row: Row, state: WorkflowState, finish: Finish) -> list[str] | None:
        findings = finish.findings if state.template.writes_memory(row.subject) else None
        if not await sql_threads.write(self.workflow_memory.finish, owner, row, finish.report, findings):
            return []
        self.kv_pins.release(owner.workflow_id, row.kv)
        return None

    async def _state(self, owner: Owner, row: Row, memory: RecalledCapsules) -> WorkflowState:
        template = self.config.templates[row.template]
        scope = rebuild_scope(template, row.parameters)
        scope.check_digest(signed_scope(row.token))
        return WorkflowState(
            task=row.task,
            parameters=row.parameters,
            template=template,
            scope=scope,
            folder=self.config.folder,
            tools={tool: await self.toolbox.describe(tool) for tool in scope.rules},
            is_read_only=self.config.is_read_only,
            steps={step["place"]: step for step in row.steps},
            actions=await sql_threads.read(self.reader.placed_actions, owner),
            memory=memory.entries,
            attempt=memory.attempt,
        )

    async def _make(self, owner: Owner, row: Row, move: Move, memory: RecalledCapsules) -> None:
        match move:
            case Ask():
                template = self.config.templates[row.template]
                model = getattr(template.roles, move.role) or template.model or self.default_model
                quoted = [entry.ref for entry in memory.entries]
                answer = await self.models.answer(owner.tenant, model, move, template.limits.answer_tokens, quoted)
                await sql_threads.write(self.workflows.add_step, owner, move.place, *answer)
                self.kv_pins.release(owner.workflow_id, {model: row.kv[model]} if model in (row.kv or ()) else None)
            case Act():
                action = await sql_threads.write(
                    self.effects.propose, owner, move.place, move.call, move.untrusted, move.veto
                )
                if action.status == "pending":
                    self.kv_pins.hold(owner.workflow_id, row.kv, action.tool)
                    began_s = time.monotonic()
                    await self.executor.execute(owner, row.token, action)
                    self.kv_pins.note_wait(action.tool, time.monotonic() - began_s)
                    self.kv_pins.hold(owner.workflow_id, row.kv)  # The wait may have outlasted the first hold.


def _check_limits(state: WorkflowState, num_questions: int) -> None:
    limits = state.template.limits
    if num_questions and len(state.steps) + num_questions > limits.steps:
        raise WorkflowFailure(f"The agents have used their {limits.steps} steps. Raise limits.steps.")
    used = sum(step["prompt_tokens"] + step["completion_tokens"] for step in state.steps.values())
    if num_questions and used >= limits.tokens:
        raise WorkflowFailure(f"The agents have used their {limits.tokens} tokens. Raise limits.tokens.")
