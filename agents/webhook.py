"""Tells approvers that an action waits, in the format of Standard Webhooks. No workflow waits for a delivery.

A notice holds only ids and the operator's own names, since no erasure can reach its receiver.
"""

import asyncio
import base64
import contextvars
import hmac
import json
import logging
import time
from collections import defaultdict
from collections.abc import Coroutine
from datetime import UTC, datetime
from typing import Any

import httpx

from memplane.agents import sql_threads
from memplane.agents.config import WebhookConfig
from memplane.agents.ledger.notices import Notice, Notices
from memplane.agents.workflow import Owner
from memplane.storage.database import OUTAGE_PAUSE_S, OUTAGES

logger = logging.getLogger(__name__)
logging.getLogger("httpx").setLevel(logging.WARNING)  # Or it logs each URL, and a webhook's may be a secret.
DEADLINE_S = 10.0
RETRY_PAUSES_S = (5, 30, 120, 600)
SENDS_PER_TENANT = 4
MAX_UNDELIVERED_PER_TENANT = 1000


class ApprovalWebhook:
    """Without a configuration it does nothing."""

    def __init__(self, config: WebhookConfig | None, notices: Notices) -> None:
        """Call on the event loop."""
        self._config = config
        self._is_open = config is not None
        self._notices = notices
        self._loop = asyncio.get_running_loop()
        self._http = httpx.AsyncClient(timeout=None, limits=httpx.Limits(max_connections=None)) if config else None
        self._tasks: set[asyncio.Task[None]] = set()
        self._undelivered: dict[str, set[str]] = defaultdict(set)
        self._turns: dict[str, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(SENDS_PER_TENANT))

    def announce(self, owner: Owner, action_id: str) -> None:
        """From any thread."""
        if self._is_open:
            self._loop.call_soon_threadsafe(self._begin, owner, action_id)

    def catch_up(self) -> None:
        """Send what a worker that has stopped may have left unsent."""
        if self._is_open:
            self._spawn(self._begin_all())

    async def close(self) -> None:
        self._is_open = False
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        if self._http:
            await self._http.aclose()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work, context=contextvars.Context())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _begin_all(self) -> None:
        while True:
            try:
                unsent = await sql_threads.read(self._notices.unsent)
                break
            except OUTAGES:
                await asyncio.sleep(OUTAGE_PAUSE_S)
        for owner, action_id in unsent:
            self._begin(owner, action_id)

    def _begin(self, owner: Owner, action_id: str) -> None:
        undelivered = self._undelivered[owner.tenant]
        if action_id in undelivered or not self._is_open:
            return
        if len(undelivered) >= MAX_UNDELIVERED_PER_TENANT:
            logger.warning("The approval webhook is too far behind to be told of %s.", action_id)
            return
        undelivered.add(action_id)
        self._spawn(self._deliver(owner, action_id))

    async def _deliver(self, owner: Owner, action_id: str) -> None:
        try:
            for pause_s in (0, *RETRY_PAUSES_S):
                await asyncio.sleep(pause_s)
                async with self._turns[owner.tenant]:
                    failure = await self._try(owner, action_id)
                if failure is None:
                    return
                logger.warning("The approval webhook was not told of %s: %s.", action_id, failure)
            await sql_threads.write(self._notices.record, owner, action_id, "undelivered")
        finally:
            self._undelivered[owner.tenant].discard(action_id)

    async def _try(self, owner: Owner, action_id: str) -> str | None:
        """Why it must be tried again. That never quotes the URL, which may hold a secret."""
        try:
            notice = await sql_threads.read(self._notices.due, owner, action_id)
            if notice is None:
                return None
            async with asyncio.timeout(DEADLINE_S):
                status = await self._post(notice)
            if not httpx.codes.is_success(status):
                return f"it answered {status}"
            await sql_threads.write(self._notices.record, owner, action_id, "delivered")
        except TimeoutError:
            return f"it gave no answer in {DEADLINE_S:g} s"
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            return f"it cannot be reached ({type(error).__name__})"
        except OUTAGES:
            return "the database is away"
        return None

    async def _post(self, notice: Notice) -> int:
        assert self._config and self._http
        now_s = int(time.time())
        timestamp = datetime.fromtimestamp(now_s, UTC).isoformat()
        body = json.dumps({"type": "action.awaiting_approval", "timestamp": timestamp, "data": notice._asdict()})
        signature = hmac.digest(self._config.key, f"{notice.action_id}.{now_s}.{body}".encode(), "sha256")
        headers = {
            "content-type": "application/json",
            "webhook-id": notice.action_id,
            "webhook-timestamp": str(now_s),
            "webhook-signature": f"v1,{base64.b64encode(signature).decode()}",
        }
        url = self._config.url.get_secret_value()
        async with self._http.stream("POST", url, content=body, headers=headers) as reply:  # Its body is never read.
            return reply.status_code
