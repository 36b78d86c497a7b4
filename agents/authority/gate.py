"""The one way to a tool: is the token valid, does the oracle allow it, can the ledger claim it?"""

import asyncio
import logging
from collections import defaultdict

from memplane.agents import sql_threads
from memplane.agents.authority.issuer import TokenIssuer
from memplane.agents.authority.oracle import PolicyOracle
from memplane.agents.authority.scope import Denial, Grant
from memplane.agents.authority.tokens import TokenError, UnknownSigner, verify_permit
from memplane.agents.ledger.effects import Effects
from memplane.agents.tools.server import ToolUnavailable
from memplane.agents.tools.toolbox import Toolbox
from memplane.agents.validation import tool_violation
from memplane.agents.workflow import Action, Outcome, Owner
from memplane.storage.database import OUTAGE_PAUSE_S, OUTAGES

logger = logging.getLogger(__name__)
ORACLE_TIMEOUT_S = 10.0


class Authorizer:
    """The token and the oracle: the checks that change nothing."""

    def __init__(self, issuer: TokenIssuer, oracle: PolicyOracle) -> None:
        self._issuer = issuer
        self._oracle = oracle
        self._public_keys: list[bytes] = []
        # Tenants take turns, so that one's backlog never runs down the clock on another's call.
        self._turns: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def check(self, permit: str, owner: Owner, action: Action) -> Grant:
        """Raises TokenError or Denial."""
        try:
            signed_scope = verify_permit(permit, self._public_keys, owner, action)
        except UnknownSigner:
            self._public_keys = await self._issuer.public_keys()
            signed_scope = verify_permit(permit, self._public_keys, owner, action)
        try:
            async with self._turns[owner.tenant], asyncio.timeout(ORACLE_TIMEOUT_S):
                return await self._oracle(owner, signed_scope, action.call, action.untrusted)
        except Denial:
            raise
        except Exception as error:
            logger.exception("The oracle gave no verdict")
            raise Denial(f"The oracle gave no verdict ({type(error).__name__}), so nothing was sent.") from error


class Gate:
    def __init__(self, authorizer: Authorizer, effects: Effects, toolbox: Toolbox) -> None:
        self._authorizer = authorizer
        self._effects = effects
        self._toolbox = toolbox

    async def execute(self, permit: str, owner: Owner, action: Action) -> None:
        """Send the action, hold it for approval or refuse it, and leave the outcome in the ledger.

        This one copy of the action is what is checked, claimed and sent.
        """
        try:
            grant = await self._authorizer.check(permit, owner, action)
            arguments = self._toolbox.with_idempotency_key(action)
            # Servers coerce what they are given, and "500" would then pass a rule that forbids 500.
            tool = await self._toolbox.confirm(action.tool)
            if problem := await asyncio.to_thread(tool_violation, tool.schema, arguments):
                raise Denial(f"The arguments do not fit the tool's own schema: {problem}.")
        except TokenError as error:
            await sql_threads.write(self._effects.refuse, owner, action.id, Outcome("denied", str(error)), "token")
        except Denial as denial:
            await sql_threads.write(self._effects.refuse, owner, action.id, Outcome("denied", str(denial)), "oracle")
        except ToolUnavailable as error:
            logger.warning("%s %s", error, error.detail)
            await sql_threads.write(
                self._effects.refuse, owner, action.id, Outcome("failed", f"{error} Nothing was sent."), "oracle"
            )
        else:
            send = await sql_threads.write(self._effects.claim, owner, action, grant)
            if send:
                await self._settle(owner, action.id, send, await self._toolbox.call(action.tool, arguments))

    async def _settle(self, owner: Owner, action_id: str, send: int, outcome: Outcome) -> None:
        """Nobody else knows the outcome, so it waits for the database for as long as this worker lives."""
        while True:
            try:
                return await sql_threads.write(self._effects.settle, owner, action_id, send, outcome)
            except OUTAGES:
                await asyncio.sleep(OUTAGE_PAUSE_S)
