"""Real MCP servers, and all that they can do wrong."""

import asyncio
import subprocess
import sys
from contextlib import contextmanager

import psutil
import pytest
from live_cluster import is_running
from shop import LIST, PERMIT_ALL, REFUND, SERVER, SHIP_RULE, statuses

from memplane.agents.preflight import examine
from memplane.agents.tools.server import ToolUnavailable
from memplane.agents.workflow import Owner, Resolution
from memplane.cluster.launch.preflight import free_port
from memplane.memory.access import Viewer
from memplane.wire.errors import ApiError

pytestmark = pytest.mark.anyio


@contextmanager
def http_server(shop, port):
    with psutil.Popen([sys.executable, SERVER, str(port)], cwd=shop.folder, stderr=subprocess.DEVNULL) as server:
        try:
            yield server
        finally:
            server.kill()


async def listening(shop, server):
    await shop.until(lambda: any(link.status == "LISTEN" for link in server.net_connections()))


async def test_a_server_that_is_busy_with_one_call_is_not_restarted_for_another(shop):
    await shop.start(timeout_s=1)
    workflow = await shop.run(("about", {}), ("misbehave", {"how": "freeze"}), LIST)
    assert statuses(workflow) == ["executed", "in_doubt", "failed"]
    server = psutil.Process(workflow.actions[0].result["pid"])
    assert is_running(server)
    server.kill()  # Or closing would wait for it.


async def test_a_tool_that_fails_crashes_or_floods_gets_a_status_and_is_called_once_whatever_it_says_of_itself(shop):
    ways = ["error", "crash", "flood", "well"]
    await shop.start()
    workflow = await shop.run(*(("misbehave", {"how": how}) for how in ways))
    assert (workflow.status, statuses(workflow)) == ("failed", ["failed", "in_doubt", "executed", "executed"])
    assert "out of stock" in workflow.actions[0].reason
    assert len(workflow.actions[2].result) == 256 * 1024
    assert shop.effects == [{"how": how} for how in ways]


async def test_a_call_that_times_out_is_in_doubt_until_another_person_resolves_it(shop):
    service = await shop.start(timeout_s=1)
    workflow = await shop.run(("misbehave", {"how": "wait"}))
    assert (statuses(workflow), len(shop.effects)) == (["in_doubt"], 1)
    where, found = (Owner("acme", workflow.id), workflow.actions[0].id), Resolution(outcome="executed")
    with pytest.raises(ApiError, match="This key submitted"):
        service.decide(*where, "app", found)
    action = service.decide(*where, "boss", found)
    assert (action.status, action.decided_by, len(shop.effects)) == ("executed", "boss", 1)
    with pytest.raises(ApiError, match="not in_doubt"):
        service.decide(*where, "boss", Resolution(outcome="failed"))


async def test_a_call_that_outlasts_many_heartbeats_is_not_taken_for_lost(shop, monkeypatch):
    monkeypatch.setattr("memplane.agents.ledger.worker_registry.DEAD_AFTER_S", 0.1)
    monkeypatch.setattr("memplane.agents.ledger.worker_registry.HEARTBEAT_S", 0.05)
    monkeypatch.setattr("memplane.agents.sweeper.IDLE_SWEEP_S", 0)
    await shop.start()
    owner = await shop.submit(("misbehave", {"how": "wait"}))
    await shop.until(lambda: shop.effects)
    await asyncio.sleep(0.5)
    (shop.folder / "go").touch()
    assert (statuses(await shop.ended(owner)), len(shop.effects)) == (["executed"], 1)


@pytest.mark.parametrize(("drop", "status", "sends"), [("once", "executed", 2), ("always", "in_doubt", 3)])
async def test_a_lost_answer_is_asked_for_again_under_the_same_idempotency_key(shop, drop, status, sends):
    service = await shop.start(allow=[SHIP_RULE])
    (shop.folder / "drop").write_text(drop)
    workflow = await shop.run(("ship", {"order_id": "7"}))
    assert (statuses(workflow), shop.effects) == ([status], [{"shipped": "7"}])
    assert [entry.event for entry in service.reader.audit(Viewer("acme"), 100, 0).data].count("allowed") == sends
    assert statuses(await shop.run(("ship", {"order_id": "8", "request_id": "mine"}))) == ["denied"]


@pytest.mark.usefixtures("unforked")
async def test_tools_get_no_secrets_come_back_after_dying_and_stop_with_the_worker(shop, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", "secret")
    await shop.start(env={"SHOP_KEY": "given"})
    first = (await shop.run(("about", {}))).actions[0].result
    assert first["environment"]["SHOP_KEY"] == "given"
    assert "RAY_AUTH_TOKEN" not in first["environment"]
    (process := psutil.Process(first["pid"])).kill()
    await shop.until(lambda: not is_running(process))
    second = psutil.Process((await shop.run(("about", {}))).actions[0].result["pid"])
    assert is_running(second)
    await shop.stop()
    assert not is_running(second)


async def test_a_server_over_http_is_used_and_one_that_returns_in_mid_call_is_sent_nothing_twice(shop):
    settings = {"url": f"http://127.0.0.1:{(port := free_port())}/mcp", "headers": {"x-key": "k"}}
    assert "tools.shop.url" in (await examine(shop.config(**settings), ["acme"]))[0].message
    await shop.start(**settings)
    with http_server(shop, port) as server:
        await listening(shop, server)
        assert statuses(await shop.run(LIST, ("refund", REFUND))) == ["executed"] * 2
        cut = await shop.submit(("misbehave", {"how": "wait"}))
        await shop.until(lambda: len(shop.effects) == 2)
    assert "Nothing was sent" in (await shop.run(LIST)).actions[0].reason
    with http_server(shop, port) as server:
        await listening(shop, server)
        assert statuses(await shop.run(LIST)) == ["executed"]
        assert statuses(await shop.ended(cut)) == ["in_doubt"]
    assert shop.effects == [REFUND, {"how": "wait"}]


async def test_a_tool_whose_schema_changes_is_not_called_until_the_operator_pins_it_again(shop):
    allow = [{"tool": "shop.note", "arguments": {"text": {"enum": ["a", "b", "c"]}}}]
    await shop.start(allow=allow)
    assert statuses(await shop.run(("note", {"text": "a"}))) == ["executed"]
    (shop.folder / "changed").touch()
    await shop.start(allow=allow)
    assert "not the one that was pinned" in (await shop.run(("note", {"text": "b"}))).actions[0].reason
    (finding,) = await examine(shop.config(allow=allow), ["acme"])
    assert finding.level == "error" and "--repin" in finding.message
    await examine(shop.config(allow=allow), ["acme"], repin=True)
    assert statuses(await shop.run(("note", {"text": "c"}))) == ["executed"]
    assert shop.effects == [{"note": "a"}, {"note": "c"}]


async def test_no_call_goes_to_a_server_that_lacks_a_tool_which_the_policy_names(shop):
    await shop.start(policy=PERMIT_ALL + 'forbid(principal, action == Action::"shop.list_ordres", resource);')
    with pytest.raises(ToolUnavailable, match="The policy names a tool"):
        await shop.service._runner.toolbox.confirm("shop.list_orders")
