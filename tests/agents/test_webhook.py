"""Notices of actions that await approval, as a receiver on loopback gets them."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from shop import statuses

from memplane.agents.audit import verify
from memplane.memory.access import Viewer

pytestmark = [pytest.mark.anyio, pytest.mark.slow]
SECRET = "whsec_" + base64.b64encode(bytes(range(32))).decode()
ALLOW = [{"tool": "shop.note", "arguments": {"text": {}}, "approval": {"unless": {"text": {"const": "routine"}}}}]
NOTE = ("note", {"text": "Zelda owes 5"})
HANG = None


class Receiver(ThreadingHTTPServer):
    """Gives its `answers` in order, and then 204."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.answers = []
        self.received = []
        self.may_end = threading.Event()
        webhook = {"url": f"http://127.0.0.1:{self.server_port}/hunter2", "secret": SECRET}
        self.settings = {"allow": ALLOW, "top": {"approval_webhook": webhook}}

    @property
    def ids(self):
        return [headers["webhook-id"] for headers, _ in self.received]


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        status = self.server.answers.pop(0) if self.server.answers else 204
        self.server.received.append((dict(self.headers), self.rfile.read(int(self.headers["content-length"]))))
        if status is HANG:
            self.server.may_end.wait(90)
            return
        self.send_response(status)
        self.end_headers()


@pytest.fixture
def receiver(monkeypatch):
    monkeypatch.setattr("memplane.agents.webhook.RETRY_PAUSES_S", (0, 0))
    with Receiver() as receiver:
        threading.Thread(target=receiver.serve_forever, args=(0.01,), daemon=True).start()
        yield receiver
        receiver.may_end.set()
        receiver.shutdown()


def audit(shop):
    return shop.service.reader.audit(Viewer("acme"), 100, 0).data


def notices(shop):
    return [(entry.action_id, entry.event) for entry in audit(shop) if entry.kind == "notice"]


@pytest.mark.usefixtures("either_database")
async def test_a_notice_is_signed_with_its_time_and_holds_nothing_of_the_subject(shop, receiver):
    from openai import InvalidWebhookSignatureError, OpenAI  # Another's reading of Standard Webhooks.

    receiver.answers = [500]
    await shop.start(**receiver.settings)
    workflow = await shop.run(("note", {"text": "routine"}), NOTE, subject="zelda", task="Remind Zelda.")
    held = workflow.actions[1]
    await shop.until(lambda: notices(shop))
    assert (notices(shop), receiver.ids) == ([(held.id, "delivered")], [held.id] * 2)
    assert verify(audit(shop), []).head.number == len(audit(shop))
    headers, body = receiver.received[1]
    ids = {"tenant": "acme", "workflow_id": workflow.id, "action_id": held.id}
    assert json.loads(body)["data"] == ids | {"template": "refund", "tool": "shop.note", "expires_at": held.expires_at}
    assert "zelda" not in str(receiver.received).lower() and held.digest not in str(receiver.received)
    check = OpenAI(api_key="unused", webhook_secret=SECRET).webhooks.verify_signature
    check(body, headers)
    with pytest.raises(InvalidWebhookSignatureError):
        check(body, headers | {"webhook-timestamp": str(int(headers["webhook-timestamp"]) + 1)})


async def test_a_silent_receiver_is_tried_a_few_times_and_its_url_stays_secret(shop, receiver, monkeypatch, caplog):
    monkeypatch.setattr("memplane.agents.webhook.DEADLINE_S", 0.5)
    receiver.answers = [HANG] * 2
    monkeypatch.setattr("memplane.agents.webhook.RETRY_PAUSES_S", (0,))
    await shop.start(**receiver.settings)
    (held,) = (await shop.run(NOTE)).actions
    await shop.until(lambda: notices(shop))
    assert notices(shop) == [(held.id, "undelivered")]
    assert caplog.text.count("gave no answer") == 2 and "hunter2" not in caplog.text


async def test_a_silent_receiver_holds_up_no_workflow_and_the_next_worker_sends_what_is_left(
    shop, receiver, monkeypatch
):
    monkeypatch.setattr("memplane.agents.webhook.DEADLINE_S", 600)
    await shop.start(**receiver.settings)
    (told,) = (await shop.run(NOTE)).actions
    await shop.until(lambda: notices(shop))
    receiver.answers = [HANG, HANG]
    (left,) = (await shop.run(NOTE)).actions
    (approved,) = (await shop.rested(owner := await shop.submit(NOTE))).actions
    await shop.until(lambda: len(receiver.received) == 3)
    shop.approve(owner, approved)
    assert statuses(await shop.ended(owner)) == ["executed"]

    await shop.start(**receiver.settings)

    await shop.until(lambda: len(notices(shop)) == 2)
    assert notices(shop) == [(told.id, "delivered"), (left.id, "delivered")]
    assert receiver.ids[3:] == [left.id]
    await shop.stop()  # While this loop runs, or DBOS may put a recovered run on its own.
