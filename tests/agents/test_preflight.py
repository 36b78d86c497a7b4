"""What `memplane doctor` finds, against the real tool server."""

import pytest
from shop import LIST_RULE, PERMIT_ALL, REFUND_RULE

from memplane.agents.preflight import examine

pytestmark = pytest.mark.anyio
FORBID_REFUND = 'forbid(principal, action == Action::"shop.refund", resource)'


async def messages(shop, level, **settings):
    findings = await examine(shop.config(**settings), ["acme"])
    assert all("\n" not in finding.message for finding in findings)
    return [finding.message for finding in findings if finding.level == level]


@pytest.mark.parametrize(
    ("command", "problem"), [(["no-such-program"], "no-such-program: No such file"), (["python", "gone.py"], "gone.py")]
)
async def test_a_server_that_does_not_start_is_named(shop, command, problem):
    (error,) = await messages(shop, "error", command=command)
    assert problem in error


async def test_every_mistake_about_tools_is_an_error_of_one_line(shop):
    policy = """forbid(principal, action == Action::"shop.refnud", resource);
        forbid(principal, action == Action::"refund", resource);
        forbid(principal, action, resource == Template::"refunds");"""
    allow = [{"tool": "shop.shpi"}, {"tool": "shop.refund", "arguments": {"order_id": {}}}]
    allow += [{"tool": "shop.about", "arguments": {"colour": {}}}]
    server = {"read_only": ["list_order"], "idempotency_keys": {"ship": "request"}}
    errors = await messages(shop, "error", policy=policy, allow=allow, **server)
    expected = ["mean shop.list_orders?", "names 'request'", "mean shop.ship?", "leaves out 'amount'", "lists 'colour'"]
    expected += ["mean shop.refund?", "mean shop.refund?", "mean refund?"]
    assert all(words in error for words, error in zip(expected, errors, strict=True))


async def test_a_policy_or_form_that_would_deny_allowed_calls_is_a_problem(shop):
    policy = f"""permit(principal, action in [Action::"shop.refund", Action::"shop.pay"], resource);
        @id("typo") {FORBID_REFUND} when {{ context.arguments.amuont > 4 }};
        @id("type") {FORBID_REFUND} when {{ context.arguments.order_id > 4 }};
        @id("cents") forbid(principal, action == Action::"shop.pay", resource) when {{ context.arguments.amount > 4 }};
        @id("elsewhere") forbid(principal, action, resource == Template::"zzz") when {{ context.arguments.x }};"""
    pay = {"tool": "shop.pay", "arguments": {"order_id": {"type": "integer"}, "amount": {"decimal": 2}}}
    pay["approval"] = {"unless": {"order_id": {"from": {"tool": "shop.refund", "path": "$.id"}}}}
    problems = await messages(shop, "problem", policy=policy, allow=[LIST_RULE, REFUND_RULE, pay])
    expected = [
        "No `permit` covers shop.list_orders",
        "amuont",
        "rule 'type'",
        "the tool takes string",
        "only ['result']",
    ]
    assert len(problems) == 5 and all(any(words in problem for problem in problems) for words in expected)


async def test_a_sound_configuration_gets_only_a_note_on_its_free_text(shop):
    policy = PERMIT_ALL + FORBID_REFUND + "when { context.arguments.amount > 4 };"
    (finding,) = await examine(shop.config(policy), ["acme"])
    assert finding.level == "note" and "'how' as free text" in finding.message


async def test_a_database_that_is_away_is_named_without_its_password(shop):
    shop.database = f"postgresql://me:hunter2@/ledger?host={shop.folder}"
    (error,) = await messages(shop, "error")
    assert "The database ledger cannot be opened" in error and "hunter2" not in error


async def test_where_nobody_would_start_it_again_what_is_away_is_only_a_problem_and_the_rest_is_checked(shop):
    shop.database = f"postgresql://me@/ledger?host={shop.folder}"
    tools = {"shop": {"command": shop.command}, "crm": {"command": ["no-such-program"], "read_only": ["find"]}}
    policy = PERMIT_ALL + 'forbid(principal, action == Action::"crm.erase", resource);'
    config = shop.config(policy, [{"tool": "crm.greet"}, {"tool": "shop.abuot"}], top={"tools": tools})
    database, server, misspelt = await examine(config, ["acme"], may_be_away=True)
    assert (database.level, server.level, misspelt.level) == ("problem", "problem", "error")
    assert "cannot be opened" in database.message and "'crm'" in server.message and "shop.about?" in misspelt.message


async def test_a_rule_that_would_read_one_amount_in_two_units_is_an_error(shop):
    def template(amount):
        return {"allow": [{"tool": "shop.refund", "arguments": {"order_id": {}, "amount": amount}}]}

    top = {"templates": {"cents": template({"decimal": 2}), "whole": template({"type": "integer"})}}
    limit = " when { context.arguments.amount > 15000 };"
    (error,) = await messages(shop, "error", top=top, policy=PERMIT_ALL + FORBID_REFUND + limit)
    assert "'cents'" in error and "'whole'" in error
    for_one = FORBID_REFUND.replace("resource", 'resource == Template::"cents"')
    assert await messages(shop, "error", top=top, policy=PERMIT_ALL + for_one + limit) == []
