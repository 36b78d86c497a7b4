"""The one way to a tool: is the token valid, does the oracle allow it, can the ledger claim it?"""

import asyncio
import logging

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from memplane.agents.ledger import Ledger, Outcome
from memplane.agents.oracle import Denial, Grant, Oracle
from memplane.agents.schemas import violation
from memplane.agents.tokens import Owner, TokenError, verify_permit
from memplane.agents.tools import Toolbox, ToolUnavailable
from memplane.agents.workflow import Call

logger = logging.getLogger(__name__)
ORACLE_TIMEOUT_S = 10.0


class Gate:
    def __init__(self, public_key: Ed25519PublicKey, oracle: Oracle, ledger: Ledger, toolbox: Toolbox) -> None:
        self._public_key, self._oracle, self._ledger, self._toolbox = public_key, oracle, ledger, toolbox

    async def execute(self, permit: str, owner: Owner, action_id: str) -> None:
        """Send the action or refuse it, and leave the outcome in the ledger."""
        # Read once: what is checked below is the very copy that is sent.
        action = self._ledger.action(owner, action_id)
        call = action.call
        try:
            signed_scope = verify_permit(permit, self._public_key, owner, action)
            grant = await self._ask_oracle(owner, signed_scope, call)
            # Servers coerce what they are given, and "500" would then pass a rule that forbids 500.
            if problem := violation((await self._toolbox.describe(call.tool)).schema, call.arguments):
                raise Denial(f"The arguments do not fit the tool's own schema: {problem}.")
        except TokenError as error:
            self._ledger.refuse(owner, action_id, Outcome("denied", str(error)), "token")
        except Denial as denial:
            self._ledger.refuse(owner, action_id, Outcome("denied", str(denial)), "oracle")
        except ToolUnavailable as error:
            logger.warning("%s %s", error, error.detail)
            self._ledger.refuse(owner, action_id, Outcome("failed", f"{error} Nothing was sent."), "oracle")
        else:
            if self._ledger.claim(owner, action, grant.max_calls):
                self._ledger.settle(owner, action_id, await self._toolbox.call(call))

    async def _ask_oracle(self, owner: Owner, signed_scope: str, call: Call) -> Grant:
        try:
            async with asyncio.timeout(ORACLE_TIMEOUT_S):
                return await asyncio.to_thread(self._oracle.judge, owner, signed_scope, call)
        except Denial:
            raise
        except Exception as error:
            logger.exception("The oracle gave no verdict")
            raise Denial(f"The oracle gave no verdict ({type(error).__name__}), so nothing was sent.") from error
