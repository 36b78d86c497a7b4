"""Takes an action through the gate, and sees it to its outcome even if its workflow is stopped meanwhile."""

import asyncio

from memplane.agents import sql_threads
from memplane.agents.authority.gate import Gate
from memplane.agents.authority.issuer import TokenIssuer
from memplane.agents.authority.tokens import PermitClaims, TokenError
from memplane.agents.ledger.effects import Effects
from memplane.agents.ledger.reader import LedgerReader
from memplane.agents.workflow import Action, Outcome, Owner

RESEND_PAUSE_S = 1.0
OTHER_SENDER_POLL_S = 0.5


class Executor:
    def __init__(self, issuer: TokenIssuer, gate: Gate, reader: LedgerReader, effects: Effects) -> None:
        self._issuer = issuer
        self._gate = gate
        self._reader = reader
        self._effects = effects
        self._under_way: dict[str, asyncio.Task[None]] = {}

    async def execute(self, owner: Owner, token: str, action: Action) -> None:
        if action.id not in self._under_way:
            task = self._under_way[action.id] = asyncio.create_task(self._attempt(owner, token, action))
            task.add_done_callback(lambda _: self._under_way.pop(action.id))
        await asyncio.shield(self._under_way[action.id])

    async def close(self, grace_s: float) -> None:
        """Give the calls under way this long to end."""
        if tasks := list(self._under_way.values()):
            await asyncio.wait(tasks, timeout=grace_s)
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        await sql_threads.write(self._effects.abandon, self._effects.worker)

    async def _attempt(self, owner: Owner, token: str, action: Action) -> None:
        sender, num_sends = await sql_threads.read(self._reader.sending, owner, action.id)
        if sender == self._effects.worker:  # An earlier attempt broke off after its claim.
            return await sql_threads.write(self._effects.abandon, sender, action.id)
        if sender:  # That worker will report, or be found dead.
            return await asyncio.sleep(OTHER_SENDER_POLL_S)
        if num_sends:
            await asyncio.sleep(num_sends * RESEND_PAUSE_S)
        try:
            permit = await self._issuer.permit(token, owner, PermitClaims.of(action))
        except TokenError as error:
            return await sql_threads.write(
                self._effects.refuse, owner, action.id, Outcome("denied", str(error)), "token"
            )
        await self._gate.execute(permit, owner, action)
