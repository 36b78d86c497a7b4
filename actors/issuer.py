"""The issuer's deployment: the one process that reads the private key."""

import asyncio
from pathlib import Path
from typing import Any

from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from memplane.actors.bind_addresses import listen_on_node_address
from memplane.actors.start_errors import explained
from memplane.agents.authority.issuer import Issuer
from memplane.agents.authority.tokens import PermitClaims, TokenError
from memplane.agents.workflow import Owner

DEADLINE_S = 30.0


class IssuerActor:
    def __init__(self, state_dir: Path) -> None:
        listen_on_node_address()
        with explained("issuer"):
            self._issuer = Issuer(state_dir)

    async def call(self, method: str, *arguments: Any) -> Any:
        try:
            return await getattr(self._issuer, method)(*arguments)
        except TokenError as error:  # Ray would take it for a crash.
            return error


class RemoteIssuer:
    """Raises ConnectionError while the issuer is away."""

    def __init__(self, handle: Any) -> None:
        """Call on the event loop. With no template, there is no `handle`."""
        if handle:
            handle._init()  # As in WorkerHandle.
        self._handle = handle

    async def task_token(self, owner: Owner, scope_digest: str, expires_at: int) -> str:
        return await self._call("task_token", owner, scope_digest, expires_at)

    async def permit(self, task_token: str, owner: Owner, binding: PermitClaims) -> str:
        return await self._call("permit", task_token, owner, binding)

    async def public_keys(self) -> list[bytes]:
        return await self._call("public_keys")

    async def rotate(self, revoke: bool) -> None:
        await self._call("rotate", revoke)

    async def _call(self, method: str, *arguments: Any) -> Any:
        try:
            async with asyncio.timeout(DEADLINE_S):
                answer = await self._handle.call.remote(method, *arguments)
        except (TimeoutError, RayError, RayServeException) as error:
            raise ConnectionError(f"the issuer does not answer ({type(error).__name__})") from error
        if isinstance(answer, TokenError):
            raise answer
        return answer
