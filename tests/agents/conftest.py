import asyncio
import json
from pathlib import Path

import pytest
from scripted_model import ScriptedModel

from memplane.actors.worker import WorkflowWorker
from memplane.agents.config import WorkflowsConfig
from memplane.agents.workflow import Submission


class Shop:
    """Workers on one state folder, with the real MCP server of shop_server.py, Cedar and SQLite."""

    server = str(Path(__file__).with_name("shop_server.py"))

    def __init__(self, folder):
        self.folder, self.state, self.workers = folder, folder / "state", []

    def config(self, policy="permit(principal, action, resource);", allow=None, **server):
        (self.folder / "policy.cedar").write_text(policy)
        order = {"from": {"tool": "shop.list_orders", "path": "$.orders[*].id"}}
        allow = allow or [
            {"tool": "shop.list_orders", "arguments": {"customer": {"parameter": "customer"}}},
            {"tool": "shop.refund", "max_calls": 2, "arguments": {"order_id": order, "amount": {"maximum": 50}}},
            {"tool": "shop.misbehave", "arguments": {"how": {"type": "string"}}},
            {"tool": "shop.about"},
        ]
        if "url" not in server:
            server.setdefault("command", ["python", self.server])
        document = {
            "tools": {"shop": {"read_only": ["list_orders", "about"]} | server},
            "policy": "policy.cedar",
            "templates": {"refund": {"parameters": {"customer": {"type": "string"}}, "allow": allow}},
        }
        return WorkflowsConfig.model_validate(document, context={"folder": self.folder})

    def worker(self, model=None, **settings):
        self.workers.append(WorkflowWorker(self.config(**settings), self.state, "small", model or ScriptedModel()))
        return self.workers[-1]

    async def submit(self, worker, *calls, **fields):
        if calls:
            fields["actions"] = [{"tool": f"shop.{tool}", "arguments": arguments} for tool, arguments in calls]
        submission = Submission(template="refund", parameters={"customer": "ann"}, **fields)
        return (await worker.submit("acme", "app", submission, None)).id

    async def run(self, worker, *calls, **fields):
        return await self.ended(worker, await self.submit(worker, *calls, **fields))

    async def ended(self, worker, workflow_id):
        seen = 0
        async with asyncio.timeout(60):
            while not (page := await worker.events("acme", workflow_id, seen, 60)).ended:
                seen += len(page.events)
        return await worker.get("acme", workflow_id)

    async def until(self, condition):
        async with asyncio.timeout(60):
            while not condition():
                await asyncio.sleep(0.02)

    @property
    def effects(self):
        path = self.folder / "effects.jsonl"
        return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def shop(tmp_path):
    shop = Shop(tmp_path)
    yield shop
    for worker in shop.workers:
        await worker.close(0)
