"""Workers on one state folder, with the real MCP server of shop_server.py, Cedar, DBOS and SQL."""

import asyncio
import json
from contextlib import AsyncExitStack
from pathlib import Path

from scripted_model import ScriptedModel

from memplane.agents.config import WorkflowsConfig
from memplane.agents.standalone import standalone, until_rest
from memplane.agents.workflow import Approval, Owner, Submission

SERVER = str(Path(__file__).with_name("shop_server.py"))
PERMIT_ALL = "permit(principal, action, resource);"
ORDER = {"from": {"tool": "shop.list_orders", "path": "$.orders[*].id"}}
LIST_RULE = {"tool": "shop.list_orders", "arguments": {"customer": {"parameter": "customer"}}}
REFUND_RULE = {"tool": "shop.refund", "max_calls": 2, "arguments": {"order_id": ORDER, "amount": {"maximum": 50}}}
RULES = [LIST_RULE, REFUND_RULE, {"tool": "shop.misbehave", "arguments": {"how": {"type": "string"}}}]
RULES += [{"tool": "shop.about"}]
SHIP_RULE = {"tool": "shop.ship", "arguments": {"order_id": {}}}

LIST = ("list_orders", {"customer": "ann"})
REFUND = {"order_id": "ann-2", "amount": 5}
PLAN = {"read": ["shop.list_orders"], "act": ["shop.refund"]}
NO_CLAIM, AGREES, REPORT = {"claims_approval": False}, {"agrees": True}, {"report": "Refunded."}
SCRIPT = [PLAN, {"customer": "ann"}, REFUND, NO_CLAIM, AGREES, REPORT]


def statuses(workflow):
    return [action.status for action in workflow.actions]


class Shop:
    def __init__(self, folder):
        self.folder, self.state, self.database = folder, folder / "state", None
        self.service, self._running = None, AsyncExitStack()
        self.command = ["python", SERVER]

    def config(self, policy=PERMIT_ALL, allow=RULES, template=None, top=None, **server):
        (self.folder / "policy.cedar").write_text(policy)
        if "url" not in server:
            server.setdefault("command", self.command)
        declared = {
            "read_only": ["list_orders", "about", "fetch", "read_file"],
            "idempotency_keys": {"ship": "request_id"},
        }
        document = {
            "database": self.database,
            "tools": {"shop": declared | server},
            "policy": "policy.cedar",
            "templates": {
                "refund": {"parameters": {"customer": {"type": "string"}}, "allow": allow} | (template or {})
            },
        }
        return WorkflowsConfig.model_validate(document | (top or {}), context={"folder": self.folder})

    async def start(self, model=None, **settings):
        """Stops the worker before it, since a process can have only one."""
        await self.stop()
        worker = standalone(self.config(**settings), model or ScriptedModel(), "small")
        self.service = await self._running.enter_async_context(worker)
        return self.service

    async def stop(self):
        await self._running.aclose()

    async def submit(self, *calls, tenant="acme", **fields):
        if calls:
            fields["actions"] = [{"tool": f"shop.{tool}", "arguments": arguments} for tool, arguments in calls]
        submission = Submission(template="refund", parameters={"customer": "ann"}, **fields)
        return Owner(tenant, (await self.service.submit(tenant, "app", submission, None)).id)

    async def run(self, *calls, **fields):
        return await self.rested(await self.submit(*calls, **fields))

    async def rested(self, owner):
        async with asyncio.timeout(90):
            return await until_rest(self.service, owner)

    async def ended(self, owner):
        seen = 0
        async with asyncio.timeout(90):
            while not (page := await self.service.events(owner, seen, 60)).ended:
                seen += len(page.events)
        return self.service.reader.workflow(owner)

    def approve(self, owner, action, key="boss"):
        return self.service.decide(owner, action.id, key, Approval(digest=action.digest))

    async def until(self, condition):
        async with asyncio.timeout(90):
            while not condition():
                await asyncio.sleep(0.02)

    @property
    def effects(self):
        path = self.folder / "effects.jsonl"
        return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []
