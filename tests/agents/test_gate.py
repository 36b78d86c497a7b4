"""No effect outside the signed scope, and none twice. Effects are counted at the tool server."""

import asyncio
import threading
import time

import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from memplane.agents import gate as gate_module
from memplane.agents.config import TemplateConfig
from memplane.agents.gate import Gate
from memplane.agents.ledger import Authority, Ledger, new_id
from memplane.agents.oracle import Oracle
from memplane.agents.scope import Scope
from memplane.agents.tokens import Issuer, Owner, TokenError
from memplane.agents.tools import Toolbox
from memplane.agents.workflow import Call, Submission
from memplane.memory.database import actions, open_database

pytestmark = pytest.mark.anyio
PERMIT_ALL = "permit(principal, action, resource);"
RULES = [
    {
        "tool": "shop.refund",
        "max_calls": 2,
        "arguments": {"order_id": {"parameter": "customer"}, "amount": {"minimum": 1, "maximum": 50}},
    }
]
GOOD = {"order_id": "ann", "amount": 5}


class Bench:
    """The gate's parts, laid out so that a test can hand it any permit."""

    def __init__(self, shop):
        self.shop, self.key = shop, Ed25519PrivateKey.generate()
        self.issuer = Issuer(self.key)
        self.engine = open_database(shop.folder / "db")
        self.ledger = Ledger(self.engine)
        self.toolbox = Toolbox(shop.config(), shop.folder)
        self.configure(PERMIT_ALL)

    def configure(self, policy, rules=RULES):
        self.config = self.shop.config(policy, rules)
        self.oracle = Oracle(self.config, self.ledger)
        self.gate = Gate(self.issuer.public_key, self.oracle, self.ledger, self.toolbox)

    def workflow(self, tenant="acme"):
        owner, parameters = Owner(tenant, new_id("wf")), {"customer": "ann"}
        token = self.issuer.task_token(owner, Scope(self.config.templates["refund"], parameters).digest)
        submission = Submission(template="refund", open=True)
        self.ledger.create(owner, None, None, submission, Authority("refund", parameters, token))
        return owner

    def propose(self, arguments=GOOD, tool="shop.refund", owner=None):
        owner = owner or self.workflow()
        action = self.ledger.propose(owner, Call(tool=tool, arguments=arguments))
        return self.issuer.permit(self.ledger.authority(owner).token, owner, action), owner, action.id

    async def execute(self, permit, owner, action_id):
        await self.gate.execute(permit, owner, action_id)
        return self.ledger.action(owner, action_id)

    async def denial(self, permit, owner, action_id, by):
        action = await self.execute(permit, owner, action_id)
        assert (action.status, action.decided_by, self.shop.effects) == ("denied", by, [])
        return action.reason


@pytest.fixture
async def bench(shop):
    bench = Bench(shop)
    yield bench
    await bench.toolbox.close()
    bench.engine.dispose()


def claims_of(token):
    return jwt.decode(token, options={"verify_signature": False})


async def test_one_permit_used_fifty_times_at_once_has_one_effect(bench):
    proposal = bench.propose()
    await asyncio.gather(*(bench.execute(*proposal) for _ in range(50)))
    assert (await bench.execute(*proposal)).status == "executed"
    assert bench.shop.effects == [GOOD]


async def test_max_calls_holds_for_parallel_calls(bench):
    owner = bench.workflow()
    settled = await asyncio.gather(*(bench.execute(*bench.propose(owner=owner)) for _ in range(10)))
    assert sorted(action.status for action in settled) == ["denied"] * 8 + ["executed"] * 2
    assert len(bench.shop.effects) == 2


@pytest.mark.parametrize("claim", ["workflow", "tenant", "aud", "tool", "jti", "call", "exp"])
@pytest.mark.parametrize("change", ["swapped", "left out"])
async def test_a_permit_with_any_claim_changed_is_denied_even_when_well_signed(bench, claim, change):
    permit, owner, action_id = bench.propose()
    claims = claims_of(permit) | {claim: int(time.time()) - 1 if claim == "exp" else "other"}
    if change == "left out":
        del claims[claim]
    await bench.denial(jwt.encode(claims, bench.key, "EdDSA"), owner, action_id, by="token")


async def test_only_this_actions_own_permit_opens_the_gate(bench):
    for forge in [
        lambda permit, owner: bench.propose()[0],
        lambda permit, owner: bench.propose(owner=owner)[0],
        lambda permit, owner: bench.ledger.authority(owner).token,
        lambda permit, owner: jwt.encode(claims_of(permit), Ed25519PrivateKey.generate(), "EdDSA"),
        lambda permit, owner: jwt.encode(claims_of(permit), None, "none"),
    ]:
        permit, owner, action_id = bench.propose()
        await bench.denial(forge(permit, owner), owner, action_id, by="token")


async def test_a_task_token_yields_no_permit_for_another_workflow_or_tenant(bench):
    _, owner, action_id = bench.propose()
    token, action = bench.ledger.authority(owner).token, bench.ledger.action(owner, action_id)
    for other in [bench.workflow(), Owner("globex", owner.workflow_id)]:
        with pytest.raises(TokenError, match="issued for another"):
            bench.issuer.permit(token, other, action)


@pytest.mark.parametrize(
    "edit", [{"arguments": GOOD | {"amount": 6}}, {"arguments": GOOD | {"order_id": "bob"}}, {"tool": "shop.about"}]
)
async def test_a_call_edited_after_its_permit_is_denied(bench, edit):
    proposal = bench.propose()
    with bench.engine.begin() as db:
        db.execute(actions.update().values(edit))
    await bench.denial(*proposal, by="token")


async def test_a_call_edited_after_the_verdict_is_sent_as_it_was_checked(bench, monkeypatch):
    judge = bench.oracle.judge

    def judge_then_edit(*args):
        grant = judge(*args)
        with bench.engine.begin() as db:
            db.execute(actions.update().values(arguments={"order_id": "bob", "amount": 5000}))
        return grant

    monkeypatch.setattr(bench.oracle, "judge", judge_then_edit)
    await bench.execute(*bench.propose())
    assert bench.shop.effects == [GOOD]


@pytest.mark.parametrize(
    "arguments",
    [
        GOOD | {"order_id": "bob"},
        GOOD | {"amount": 51},
        GOOD | {"amount": -5},
        GOOD | {"amount": "5000"},
        GOOD | {"amount": True},
        GOOD | {"amount": {"__entity": {"type": "Tenant", "id": "acme"}}},
        GOOD | {"extra": 1},
        {"amount": 5},
    ],
    ids=str,
)
async def test_arguments_outside_the_scope_are_denied(bench, arguments):
    await bench.denial(*bench.propose(arguments), by="oracle")


@pytest.mark.parametrize(
    ("policy", "reason"),
    [
        ("", "no policy"),
        ("// nothing yet", "no policy"),
        ('permit(principal == Tenant::"globex", action, resource);', "No policy permits"),
        (PERMIT_ALL + '@id("cap") forbid(principal, action, resource) when { context.arguments.amount > 4 };', "cap"),
        (PERMIT_ALL + "forbid(principal, action, resource) when { context.arguments.amuont > 4 };", "evaluated"),
        (
            PERMIT_ALL + f"forbid(principal, action, resource) when {{ context.arguments.amount * {2**62} > 0 }};",
            "overflow",
        ),
    ],
)
async def test_a_policy_that_is_empty_forbids_or_errors_allows_no_effect(bench, policy, reason):
    bench.configure(policy)
    assert reason in await bench.denial(*bench.propose(), by="oracle")


async def test_cedar_sees_tenant_tool_template_and_arguments(bench):
    bench.configure(
        'permit(principal == Tenant::"a\\"b", action == Action::"shop.refund", resource == Template::"refund")'
        'when { context.arguments == {order_id: "ann", amount: 5} };'
    )
    assert (await bench.execute(*bench.propose(owner=bench.workflow('a"b')))).status == "executed"


async def test_an_oracle_that_is_down_allows_no_effect(bench, monkeypatch):
    def down(*args):
        raise ConnectionError

    monkeypatch.setattr(bench.oracle, "judge", down)
    assert "no verdict" in await bench.denial(*bench.propose(), by="oracle")


async def test_a_late_verdict_allows_no_effect(bench, monkeypatch):
    release, judge = threading.Event(), bench.oracle.judge
    monkeypatch.setattr(gate_module, "ORACLE_TIMEOUT_S", 0.05)
    monkeypatch.setattr(bench.oracle, "judge", lambda *args: release.wait(30) and judge(*args))
    proposal = bench.propose()
    assert "no verdict" in await bench.denial(*proposal, by="oracle")
    release.set()
    await bench.denial(*proposal, by="oracle")


@pytest.mark.parametrize("signed", ["wider", "true"])
@pytest.mark.parametrize(
    ("tool", "arguments"), [("shop.refund", {"order_id": "bob", "amount": 5000}), ("shop.misbehave", {"how": "well"})]
)
async def test_a_stolen_signing_key_widens_nothing(bench, signed, tool, arguments):
    thief, owner = Issuer(bench.key), bench.workflow()
    wider = TemplateConfig(allow=[{"tool": tool, "arguments": {name: {} for name in arguments}}])
    scope = Scope(wider if signed == "wider" else bench.config.templates["refund"], {"customer": "ann"})
    action = bench.ledger.propose(owner, Call(tool=tool, arguments=arguments))
    permit = thief.permit(thief.task_token(owner, scope.digest), owner, action)
    await bench.denial(permit, owner, action.id, by="oracle")


async def test_widening_a_template_does_not_widen_workflows_already_submitted(bench):
    owner = bench.workflow()
    bench.configure(PERMIT_ALL, [{"tool": "shop.refund", "arguments": {"order_id": {}, "amount": {}}}])
    await bench.denial(*bench.propose(GOOD | {"amount": 5000}, owner=owner), by="oracle")


async def test_a_permit_dies_with_its_workflow(bench):
    permit, owner, action_id = bench.propose()
    bench.ledger.set_status(owner, "cancelled")
    await bench.denial(permit, owner, action_id, by="ledger")
