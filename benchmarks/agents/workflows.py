"""`bench workflows`: what the gate costs, and whether workflows survive the deaths of their workers.

`check_ms` and `check_p99_ms` time the permit's check and the oracle's verdict, one at a time, without the issuer's
signing or the ledger.

Then the workflows are submitted at once over HTTP to workers on SQLite, and a random worker is killed again and again.
Each workflow reads, refunds, and ships with an idempotency key. Effects are counted at the MCP server. `duplicated`
counts those that arrived twice. `lost` counts workflows that did not end, or that have an effect which neither arrived
nor is accounted for by one in doubt.
"""

import asyncio
import os
import random
import signal
import statistics
import time
import uuid
from collections import Counter
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import httpx
from fastapi import FastAPI
from mcp.server.mcpserver import MCPServer

from memplane.agents.authority.gate import Authorizer
from memplane.agents.authority.issuer import Issuer
from memplane.agents.authority.tokens import PermitClaims
from memplane.agents.config import WorkflowsConfig
from memplane.agents.standalone import run_to_rest, standalone
from memplane.agents.workflow import ENDED, Call, Owner, Submission
from memplane.benchmarks.agents.scripts import drafted_tool, parameters_of, role_of, scripted_reply
from memplane.benchmarks.data import BenchmarkError
from memplane.benchmarks.result import Result, dots

NUM_WORKFLOWS = 200
NUM_WORKERS = 2
NUM_CHECKS = 2000
MAX_KILLS = 8
DEADLINE_S = 900.0
EFFECTS = ("refund", "ship")
POLICY = """permit (principal, action, resource);
forbid (principal, action == Action::"shop.refund", resource) when { context.arguments.amount > 10000 };"""
METHOD = (
    f"`check_ms`: the median of {NUM_CHECKS} checks, one at a time, of a permit and then by the oracle's actor, for a "
    f"call with a value found by a tool, a decimal, a total and a Cedar rule. It leaves out the issuer's signing "
    f"of the permit, and the ledger. Then {NUM_WORKFLOWS} workflows are "
    f"submitted at once over HTTP to {NUM_WORKERS} workers. Each reads, refunds, and ships with an idempotency key; "
    "half are run by agents on a scripted model. Whenever some more effects have landed, a worker chosen at random "
    "gets SIGKILL. Effects are counted at the MCP server. A workflow is lost if it does not end, or if an effect is "
    "neither received nor reported in doubt (or, for agents, planned after one that is)."
)


class Shop:
    """The receiver, and a scripted model."""

    def __init__(self) -> None:
        self.received: Counter[tuple[str, str]] = Counter()
        self.server = MCPServer("shop", log_level="ERROR")
        self.model = FastAPI()
        keys: set[str] = set()
        rng = random.Random(0)

        @self.server.tool()
        async def list_orders(customer: str) -> dict[str, Any]:
            return {"orders": [customer]}

        @self.server.tool()
        async def refund(order: str, amount: str) -> str:
            self.received["refund", order] += 1
            await asyncio.sleep(rng.uniform(0, 0.2))
            return "refunded"

        @self.server.tool()
        async def ship(order: str, key: str) -> str:
            self.received["ship", order] += key not in keys
            keys.add(key)
            await asyncio.sleep(rng.uniform(0, 0.2))
            return "shipped"

        @self.model.post("/chat/completions")
        async def answer(body: dict[str, Any]) -> dict[str, Any]:
            if role_of(body) == "researcher":
                return scripted_reply(_arguments(parameters_of(body)["customer"])[drafted_tool(body)])
            plan = {"read": ["shop.list_orders"], "act": [f"shop.{tool}" for tool in EFFECTS]}
            return scripted_reply(plan | {"claims_approval": False, "agrees": True, "report": "Done."})


def settings(folder: Path, tool_url: str, model_url: str) -> dict[str, Any]:
    """The keys of the configuration that workflows use."""
    (folder / "policy.cedar").write_text(POLICY)
    order = {"from": {"tool": "shop.list_orders", "path": "$.orders[*]"}}
    allow = [
        {"tool": "shop.list_orders", "arguments": {"customer": {"parameter": "customer"}}},
        {
            "tool": "shop.refund",
            "arguments": {"order": order, "amount": {"decimal": 2, "minimum": "0.01"}},
            "totals": {"amount": {"max": "200.00", "per": ["order"]}},
        },
        {"tool": "shop.ship", "arguments": {"order": order}},
    ]
    return {
        "workers": NUM_WORKERS,
        "tools": {
            "shop": {"url": f"{tool_url}/mcp", "read_only": ["list_orders"], "idempotency_keys": {"ship": "key"}}
        },
        "endpoints": {"scripted": {"url": model_url, "model": "scripted"}},
        "policy": str(folder / "policy.cedar"),
        "templates": {"order": {"model": "scripted", "parameters": {"customer": {"type": "string"}}, "allow": allow}},
    }


def measure(config: WorkflowsConfig, url: str, shop: Shop, progress: Callable[[str], None]) -> Result:
    """Call with the cluster of `config` running at `url`."""
    progress("Timing the gate")
    checks_ms = asyncio.run(_time_checks(config))
    figures = {"check_ms": statistics.median(checks_ms), "check_p99_ms": statistics.quantiles(checks_ms, n=100)[-1]}
    figures |= asyncio.run(_survive_kills(url, shop, NUM_WORKFLOWS, MAX_KILLS, progress))
    return Result("workflows", METHOD, figures, dots({"token and oracle": checks_ms[::10]}, "ms"))


async def _survive_kills(
    url: str, shop: Shop, count: int, max_kills: int, progress: Callable[[str], None]
) -> dict[str, float]:
    customers = [uuid.uuid4().hex for _ in range(count)]
    began_s = time.monotonic()
    killed: list[int] = []
    async with httpx.AsyncClient(base_url=url, timeout=120, trust_env=False) as http:
        killing = asyncio.create_task(_kill_workers(http, shop, len(EFFECTS) * count, max_kills, killed, progress))
        ids = await asyncio.gather(*(_submit(http, customer, bool(n % 2)) for n, customer in enumerate(customers)))
        while time.monotonic() - began_s < DEADLINE_S and await _is_any_under_way(http):
            await asyncio.sleep(1)
        killing.cancel()
        elapsed_s = time.monotonic() - began_s
        workflows = [(await _retry_while_pending(http, "GET", f"/v1/workflows/{each}")) for each in ids]
    if not killed:
        raise BenchmarkError("The workflows ended before any worker was killed. Run it again.")
    statuses = Counter(action["status"] for workflow in workflows for action in workflow["actions"])
    return {
        "workflows": count,
        "kills": len(killed),
        "lost": sum(_is_lost(workflow, shop) for workflow in workflows),
        "duplicated": sum(max(times - 1, 0) for times in shop.received.values()),
        "succeeded": sum(workflow["status"] == "succeeded" for workflow in workflows),
        "effects": shop.received.total(),
        "in_doubt": statuses["in_doubt"],
        "elapsed_s": elapsed_s,
    }


def _arguments(customer: str) -> dict[str, dict[str, str]]:
    return {
        "list_orders": {"customer": customer},
        "refund": {"order": customer, "amount": "12.50"},
        "ship": {"order": customer},
    }


def _calls(customer: str) -> list[Call]:
    return [Call(tool=f"shop.{tool}", arguments=arguments) for tool, arguments in _arguments(customer).items()]


async def _time_checks(cluster_config: WorkflowsConfig) -> list[float]:
    from memplane.actors.oracle import RemoteOracle  # Not before the cluster has set Ray's switches.

    config = cluster_config.model_copy(update={"state_dir": cluster_config.state_dir / "timing", "database": None})
    read, refund = _calls("timing")[:2]
    oracle = RemoteOracle(config)
    async with standalone(config) as service:
        submission = Submission(template="order", parameters={"customer": "timing"}, actions=[read], open=True)
        workflow = await run_to_rest(service, "bench", submission)
        owner = Owner("bench", workflow.id)
        token = service.reader.authority(owner).token
    action = workflow.actions[0].model_copy(update=dict(refund) | {"digest": refund.digest})
    await oracle.start()
    with closing(Issuer(config.state_dir)) as issuer:
        authorizer = Authorizer(issuer, oracle)
        times_ms = []
        for _ in range(NUM_CHECKS):
            permit = await issuer.permit(token, owner, PermitClaims.of(action))
            began_s = time.perf_counter()
            await authorizer.check(permit, owner, action)
            times_ms.append(1000 * (time.perf_counter() - began_s))
    return times_ms


async def _retry_while_pending(http: httpx.AsyncClient, method: str, path: str, **options: Any) -> Any:
    """As the docs tell a client to do while a worker restarts."""
    for _ in range(60):
        if (reply := await http.request(method, path, **options)).status_code != 503:
            break
        await asyncio.sleep(1)
    if reply.is_error:
        raise BenchmarkError(f"{method} {path} was answered {reply.status_code}: {reply.text}")
    return reply.json()


async def _submit(http: httpx.AsyncClient, customer: str, by_agents: bool) -> str:
    body: dict[str, Any] = {"template": "order", "task": "Refund and ship.", "parameters": {"customer": customer}}
    if not by_agents:
        body["actions"] = [call.model_dump() for call in _calls(customer)]
    return (
        await _retry_while_pending(http, "POST", "/v1/workflows", json=body, headers={"idempotency-key": customer})
    )["id"]


async def _is_any_under_way(http: httpx.AsyncClient) -> bool:
    for status in ("queued", "running"):
        if (await _retry_while_pending(http, "GET", f"/v1/workflows?status={status}&limit=1"))["data"]:
            return True
    return False


async def _kill_workers(
    http: httpx.AsyncClient, shop: Shop, num_effects: int, most: int, killed: list[int], progress: Callable[[str], None]
) -> None:
    rng = random.Random(0)
    for mark in sorted(rng.sample(range(1, num_effects * 9 // 10), most)):
        while True:
            await asyncio.sleep(0.01)
            if shop.received.total() >= mark:
                workers = (await _retry_while_pending(http, "GET", "/v1/cluster"))["workers"]
                if pids := [worker["pid"] for worker in workers if worker["pid"] not in killed]:
                    break
        pid = rng.choice(pids)
        killed.append(pid)
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
        progress(f"Killed worker {len(killed)} of {most}, after {shop.received.total()} of {num_effects} effects")


def _is_lost(workflow: dict[str, Any], shop: Shop) -> bool:
    statuses = {action["tool"]: action["status"] for action in workflow["actions"]}
    for tool in EFFECTS:
        if statuses.get(f"shop.{tool}") == "in_doubt":
            if workflow["steps"]:
                break
        elif statuses.get(f"shop.{tool}") != "executed" or not shop.received[tool, workflow["parameters"]["customer"]]:
            return True
    return workflow["status"] not in ENDED
