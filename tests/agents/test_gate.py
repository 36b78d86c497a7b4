"""No effect outside the signed scope, and none twice. Effects are counted at the tool server."""

import asyncio
import threading
import time

import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import load_pem_private_key
from shop import PERMIT_ALL

from memplane.agents.authority import gate as gate_module
from memplane.agents.authority import issuer as issuer_module
from memplane.agents.authority.gate import Authorizer, Gate
from memplane.agents.authority.issuer import Issuer
from memplane.agents.authority.oracle import Oracle
from memplane.agents.authority.scope import Scope
from memplane.agents.authority.tokens import PermitClaims, TokenError
from memplane.agents.ledger.change import Ledger
from memplane.agents.ledger.effects import Effects
from memplane.agents.ledger.reader import Authority, LedgerReader
from memplane.agents.ledger.workflows import Workflows
from memplane.agents.template import TemplateConfig
from memplane.agents.tools.pins import ToolPins
from memplane.agents.tools.toolbox import Toolbox
from memplane.agents.workflow import Call, Owner, Submission
from memplane.storage.database import open_database
from memplane.storage.records import new_id
from memplane.storage.workflow_tables import actions

pytestmark = pytest.mark.anyio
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
        self.shop, self.issuer = shop, Issuer(shop.state)
        self.key = load_pem_private_key((shop.state / "signing-key.pem").read_bytes(), None)  # As a thief would.
        self.engine = open_database(shop.config().database_target)
        self.ledger, self.reader = Ledger(self.engine), LedgerReader(self.engine)
        self.workflows, self.toolbox = Workflows(self.ledger), Toolbox(shop.config(), ToolPins(self.engine))
        self.configure(PERMIT_ALL)

    def configure(self, policy, rules=RULES):
        self.config = self.shop.config(policy, rules)
        self.oracle = Oracle(self.config, self.reader)
        self.gate = self.new_gate()

    def new_gate(self):
        """Another worker's."""
        checkpoint = Authorizer(self.issuer, lambda *arguments: asyncio.to_thread(self.oracle.judge, *arguments))
        return Gate(checkpoint, Effects(self.ledger, self.config, new_id("worker")), self.toolbox)

    async def workflow(self, tenant="acme"):
        owner, parameters, expiry = Owner(tenant, new_id("wf")), {"customer": "ann"}, int(time.time()) + 600
        token = await self.issuer.task_token(owner, Scope(self.config.templates["refund"], parameters).digest, expiry)
        submission = Submission(template="refund", open=True)
        return self.workflows.create(owner, submission, Authority("refund", "", parameters, token), expiry)

    async def propose(self, arguments=GOOD, tool="shop.refund", owner=None):
        owner = owner or await self.workflow()
        action = self.workflows.append(owner, Call(tool=tool, arguments=arguments))
        return (
            await self.issuer.permit(self.reader.authority(owner).token, owner, PermitClaims.of(action)),
            owner,
            action.id,
        )

    async def execute(self, permit, owner, action_id, gate=None):
        await (gate or self.gate).execute(permit, owner, self.reader.action(owner, action_id))
        return self.reader.action(owner, action_id)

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
    bench.issuer.close()


def claims_of(token):
    return jwt.decode(token, options={"verify_signature": False})


async def test_one_permit_used_fifty_times_at_once_by_many_workers_and_re_encoded_has_one_effect(
    either_database, bench
):
    permit, *action = await bench.propose()
    forms = [permit, permit + "==", jwt.encode(claims_of(permit), bench.key, "EdDSA", {"again": 1})]
    await asyncio.gather(*(bench.execute(forms[index % 3], *action, bench.new_gate()) for index in range(50)))
    bench.configure(PERMIT_ALL)
    assert (await bench.execute(permit, *action)).status == "executed"
    assert bench.shop.effects == [GOOD]


async def test_max_calls_holds_for_parallel_calls(bench):
    owner = await bench.workflow()
    settled = await asyncio.gather(*[bench.execute(*await bench.propose(owner=owner)) for _ in range(10)])
    assert sorted(action.status for action in settled) == ["denied"] * 8 + ["executed"] * 2
    assert len(bench.shop.effects) == 2


@pytest.mark.parametrize("claim", ["workflow", "tenant", "aud", "tool", "jti", "call", "exp"])
@pytest.mark.parametrize("change", ["swapped", "left out"])
async def test_a_permit_with_any_claim_changed_is_denied_even_when_well_signed(bench, claim, change):
    permit, owner, action_id = await bench.propose()
    claims = claims_of(permit) | {claim: int(time.time()) - 1 if claim == "exp" else "other"}
    if change == "left out":
        del claims[claim]
    await bench.denial(jwt.encode(claims, bench.key, "EdDSA"), owner, action_id, by="token")


async def test_only_this_actions_own_permit_opens_the_gate(bench):
    for index in range(5):
        permit, owner, action_id = await bench.propose()
        forgeries = [
            (await bench.propose())[0],
            (await bench.propose(owner=owner))[0],
            bench.reader.authority(owner).token,
            jwt.encode(claims_of(permit), Ed25519PrivateKey.generate(), "EdDSA"),
            jwt.encode(claims_of(permit), None, "none"),
        ]
        await bench.denial(forgeries[index], owner, action_id, by="token")


async def test_a_task_token_yields_no_permit_for_another_workflow_or_tenant(bench):
    _, owner, action_id = await bench.propose()
    token, action = bench.reader.authority(owner).token, bench.reader.action(owner, action_id)
    for other in [await bench.workflow(), Owner("globex", owner.workflow_id)]:
        with pytest.raises(TokenError, match="issued for another"):
            await bench.issuer.permit(token, other, PermitClaims.of(action))


@pytest.mark.parametrize(
    "edit", [{"arguments": GOOD | {"amount": 6}}, {"arguments": GOOD | {"order_id": "bob"}}, {"tool": "shop.about"}]
)
async def test_a_call_edited_after_its_permit_is_denied(bench, edit):
    proposal = await bench.propose()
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
    await bench.execute(*await bench.propose())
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
    await bench.denial(*await bench.propose(arguments), by="oracle")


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
    assert reason in await bench.denial(*await bench.propose(), by="oracle")


async def test_cedar_sees_tenant_tool_template_and_arguments(bench):
    bench.configure(
        'permit(principal == Tenant::"a\\"b", action == Action::"shop.refund", resource == Template::"refund")'
        'when { context.arguments == {order_id: "ann", amount: 5} };'
    )
    assert (await bench.execute(*await bench.propose(owner=await bench.workflow('a"b')))).status == "executed"


@pytest.mark.slow
async def test_a_number_beyond_64_bits_reaches_the_tool_unless_the_policy_must_judge_it(bench):
    rules = [{"tool": "shop.refund", "arguments": {"order_id": {}, "amount": {"type": "integer"}}}]
    bench.configure(PERMIT_ALL + "forbid(principal, action, resource) when { context.arguments.amount > 9 };", rules)
    for amount in (1e21, 12345678901234567890, -(2**63) - 1):
        reason = await bench.denial(*await bench.propose(GOOD | {"amount": amount}), by="oracle")
        assert reason.startswith("The argument 'amount' holds a number beyond")
    bench.configure(PERMIT_ALL, rules)
    await bench.execute(*await bench.propose(GOOD | {"amount": 12345678901234567890}))
    assert bench.shop.effects == [GOOD | {"amount": 12345678901234567890}]


async def test_an_oracle_that_is_down_allows_no_effect(bench, monkeypatch):
    def down(*args):
        raise ConnectionError

    monkeypatch.setattr(bench.oracle, "judge", down)
    assert "no verdict" in await bench.denial(*await bench.propose(), by="oracle")


async def test_a_late_verdict_allows_no_effect(bench, monkeypatch):
    release, judge = threading.Event(), bench.oracle.judge
    monkeypatch.setattr(gate_module, "ORACLE_TIMEOUT_S", 0.05)
    monkeypatch.setattr(bench.oracle, "judge", lambda *args: release.wait(30) and judge(*args))
    proposal = await bench.propose()
    assert "no verdict" in await bench.denial(*proposal, by="oracle")
    release.set()
    await bench.denial(*proposal, by="oracle")


@pytest.mark.parametrize("signed", ["wider", "true"])
@pytest.mark.parametrize(
    ("tool", "arguments"), [("shop.refund", {"order_id": "bob", "amount": 5000}), ("shop.misbehave", {"how": "well"})]
)
async def test_a_stolen_signing_key_widens_nothing(bench, signed, tool, arguments):
    thief, owner = bench.issuer, await bench.workflow()
    wider = TemplateConfig(allow=[{"tool": tool, "arguments": {name: {} for name in arguments}}])
    scope = Scope(wider if signed == "wider" else bench.config.templates["refund"], {"customer": "ann"})
    action = bench.workflows.append(owner, Call(tool=tool, arguments=arguments))
    permit = await thief.permit(await thief.task_token(owner, scope.digest, 2**40), owner, PermitClaims.of(action))
    await bench.denial(permit, owner, action.id, by="oracle")


async def test_widening_a_template_does_not_widen_workflows_already_submitted(bench):
    owner = await bench.workflow()
    bench.configure(PERMIT_ALL, [{"tool": "shop.refund", "arguments": {"order_id": {}, "amount": {}}}])
    await bench.denial(*await bench.propose(GOOD | {"amount": 5000}, owner=owner), by="oracle")


async def test_a_permit_dies_with_its_workflow(bench):
    permit, owner, action_id = await bench.propose()
    bench.workflows.end(owner, "cancelled")
    await bench.denial(permit, owner, action_id, by="ledger")


async def test_a_token_outlives_the_rotation_of_its_key_unless_that_is_revoked(bench, monkeypatch):
    early = await bench.workflow()
    assert (await bench.execute(*await bench.propose(owner=early))).status == "executed"
    (first_key,) = await bench.issuer.public_keys()
    monkeypatch.setattr(issuer_module, "KEY_LIFE_S", -1)
    await bench.workflow()
    bench.issuer.close()
    bench.issuer = Issuer(bench.shop.state)
    bench.configure(PERMIT_ALL)
    assert (await bench.issuer.public_keys())[1:] == [first_key]
    assert b"PRIVATE" not in b"".join(path.read_bytes() for path in (bench.shop.state / "retired-keys").iterdir())
    assert (await bench.execute(*await bench.propose(owner=early))).status == "executed"
    await bench.issuer.rotate(revoke=True)
    with pytest.raises(TokenError, match="revoked"):
        await bench.propose(owner=early)
    assert (await bench.execute(*await bench.propose())).status == "executed"
