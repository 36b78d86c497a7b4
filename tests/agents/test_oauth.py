"""The client credentials grant, against a server on loopback that the MCP SDK guards."""

import logging

import pytest
from notes import files_with
from oauth_shop import SECRET, oauth_shop
from shop import statuses

from memplane.agents.preflight import examine

pytestmark = [pytest.mark.anyio, pytest.mark.slow]
ALLOW = [{"tool": "shop.note", "arguments": {"text": {"enum": ["a", "b", "c", "d"]}}}]


@pytest.fixture
def remote():
    with oauth_shop() as remote:
        yield remote


def settings(remote, **changes):
    oauth = {"issuer": remote.issuer, "client_id": "memplane", "client_secret": f"{SECRET}\n", "scopes": ["notes"]}
    return {"allow": ALLOW, "url": remote.url, "oauth": oauth | changes, "read_only": [], "idempotency_keys": {}}


async def test_a_token_is_fetched_kept_and_renewed_and_no_secret_is_logged_or_stored(remote, shop, caplog):
    caplog.set_level(logging.DEBUG)
    await shop.start(**settings(remote))
    assert statuses(await shop.run(("note", {"text": "a"}), ("note", {"text": "b"}))) == ["executed"] * 2
    assert len(remote.issued) == 1
    remote.valid.clear()
    assert statuses(await shop.run(("note", {"text": "c"}))) == ["executed"]
    assert len(remote.issued) == 2
    remote.valid.clear()
    remote.secret = "rotated"
    (refused,) = (await shop.run(("note", {"text": "d"}))).actions
    assert refused.reason == "The tool server 'shop' does not let memplane in. Nothing was sent."
    assert remote.notes == ["a", "b", "c"]
    await shop.stop()
    assert "tools.shop.oauth" in caplog.text
    for secret in ("s3cret", *remote.issued):
        assert secret not in caplog.text and files_with(shop.folder, secret) == []


async def test_the_doctor_says_why_it_is_not_let_in(remote, shop):
    async def messages(**given):
        return " ".join(each.message for each in await examine(shop.config(**given), ["acme"]))

    assert await messages(**settings(remote)) == ""
    wrong = await messages(**settings(remote, client_secret="hunter2"))
    assert "invalid_client" in wrong and "tools.shop.oauth" in wrong and "hunter2" not in wrong
    assert "scopes" in await messages(**settings(remote, scopes=["other"]))
    assert "`oauth`" in await messages(**settings(remote) | {"oauth": None})
