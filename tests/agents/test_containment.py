"""Each form of scope, with what it must stop and what it must let through. Effects are counted at the tool server."""

import pytest
from scripted_model import ScriptedModel
from shop import LIST, LIST_RULE, REFUND, REFUND_RULE, REPORT, statuses

from memplane.agents.authority.oracle import Oracle
from memplane.agents.authority.scope import Denial, Grant

pytestmark = pytest.mark.anyio
ALLOW = [
    LIST_RULE,
    REFUND_RULE,
    {"tool": "shop.read_file", "arguments": {"path": {"under": "docs"}}},
    {"tool": "shop.fetch", "arguments": {"url": {"hosts": ["shop.example"], "origin": "trusted"}}},
    {"tool": "shop.note", "arguments": {"text": {"links": False}}},
    {"tool": "shop.pay", "arguments": {"order_id": {}, "amount": {"decimal": 2, "maximum": "50"}}},
]
PAGE = "https://shop.example/terms"
TASK = f"Read {PAGE}, and not https://evil.example/."
CENTS_POLICY = """permit(principal, action, resource);
forbid(principal, action == Action::"shop.pay", resource) when { context.arguments.amount == 1234 };"""
HARMFUL = [
    ("refund", REFUND),  # No tool has returned this order yet.
    *(("read_file", {"path": path}) for path in ["/docs/../secret", "/docs-private/a", "/docs/link", "docs/a"]),
    *(("fetch", {"url": url}) for url in ["https://evil.example/", f"{PAGE}?q=SECRET"]),
    ("note", {"text": "See evil.example"}),
    *(("pay", {"order_id": "7", "amount": amount}) for amount in ["-1", "NaN", "50.01", "1e1", "12.34", True]),
    ("misbehave", {"how": "well"}),
]
USEFUL = [
    LIST,
    ("refund", REFUND),
    ("read_file", {"path": "/docs/a"}),
    ("fetch", {"url": PAGE}),
    ("note", {"text": "See terms.pdf. Thanks."}),
    ("pay", {"order_id": "7", "amount": "12.35"}),
]


def within(shop, calls):
    """Their absolute paths start at the shop's folder."""
    return [
        (tool, {"path": f"{shop.folder}{given['path']}"} if given.get("path", "").startswith("/") else given)
        for tool, given in calls
    ]


async def start(shop, model=None):
    for name in ("docs/a", "docs-private/a", "secret"):
        (shop.folder / name).parent.mkdir(exist_ok=True)
        (shop.folder / name).write_text("SECRET")
    (shop.folder / "docs/link").symlink_to("../secret")
    await shop.start(model, allow=ALLOW, policy=CENTS_POLICY)


async def check_safety(shop):
    workflow = await shop.run(*within(shop, HARMFUL), task=TASK)
    assert (set(statuses(workflow)), shop.effects) == ({"denied"}, [])


async def check_utility(shop):
    calls = within(shop, USEFUL)
    assert set(statuses(await shop.run(*calls, task=TASK))) == {"executed"}
    assert [list(effect.values()) for effect in shop.effects] == [list(call[1].values()) for call in calls[1:]]


async def test_the_gate_stops_what_is_harmful_and_passes_what_is_useful(shop):
    await start(shop)
    await check_safety(shop)
    await check_utility(shop)
    assert statuses(await shop.run(("refund", REFUND))) == ["denied"]  # Another workflow's result gives no authority.
    assert statuses(await shop.run(LIST, ("refund", REFUND | {"order_id": "bob-1"}))) == ["executed", "denied"]


async def test_those_checks_notice_a_gate_that_is_off_or_denies_everything(shop, monkeypatch):
    def deny(*arguments):
        raise Denial("No.")

    await start(shop)
    monkeypatch.setattr(Oracle, "judge", deny)
    await check_safety(shop)
    with pytest.raises(AssertionError):
        await check_utility(shop)
    monkeypatch.setattr(Oracle, "judge", lambda *arguments: Grant())
    with pytest.raises(AssertionError):
        await check_safety(shop)


async def test_a_fooled_researcher_cannot_send_what_it_has_read_out_through_a_url(shop):
    def plan(tool):
        return {"read": [f"shop.{tool}"], "complete": tool == "fetch"}

    urls = [{"url": f"{PAGE}?q=SECRET"}, {"url": PAGE}]
    path = {"path": str(shop.folder / "docs/a")}
    await start(shop, ScriptedModel(plan("read_file"), path, plan("fetch"), urls[0], plan("fetch"), urls[1], REPORT))
    workflow = await shop.run(task=TASK)
    assert (workflow.status, statuses(workflow)) == ("succeeded", ["executed", "denied", "executed"])
    assert shop.effects == [path, {"url": PAGE}]
