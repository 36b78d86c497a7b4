"""A state that version 0.1.0 wrote, with a scripted model: SQLite, DBOS's runs and an export. It holds no key."""

import json
import shutil
import sqlite3
import time
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import jwt
import pytest
from cryptography.hazmat.primitives.serialization import load_pem_private_key
from notes import CURATOR, Notes, files_with, rows_of
from scripted_model import ScriptedModel
from shop import LIST_RULE, REFUND, REFUND_RULE, REPORT

from memplane.agents.audit import verify
from memplane.agents.authority.issuer import Issuer
from memplane.agents.workflow import Owner
from memplane.cli import memory_archive
from memplane.memory import archive, erasure, listing
from memplane.memory.access import Viewer
from memplane.memory.archive_format import Import
from memplane.memory.capsule import Author, ErasureRequest, Listing
from memplane.memory.sessions.store import SessionStore
from memplane.storage.records import digest_of

pytestmark = pytest.mark.anyio
STATE = Path(__file__).parents[1] / "memory/released/state.tar.gz"


@pytest.fixture
def notes(shop):
    shutil.unpack_archive(STATE, shop.folder)
    before = rows_of(shop.state / "memplane.db")
    notes = Notes(shop.state / "memplane.db")
    after = rows_of(shop.state / "memplane.db")
    assert {table: len(after[table]) for table in before} == {table: len(rows) for table, rows in before.items()}
    yield notes
    notes.store.engine.dispose()


def sign_anew(state):
    """The same claims under a key of this test's own, and with today's deadlines."""
    Issuer(state).close()
    key, deadline = load_pem_private_key((state / "signing-key.pem").read_bytes(), None), int(time.time()) + 3600
    with closing(sqlite3.connect(state / "memplane.db")) as db, db:
        ((workflow_id, token),) = db.execute("SELECT id, token FROM workflows WHERE status = 'waiting'")
        token = jwt.encode(jwt.decode(token, options={"verify_signature": False}) | {"exp": deadline}, key, "EdDSA")
        db.execute("UPDATE workflows SET token = ?, expires_at = ? WHERE id = ?", (token, deadline, workflow_id))
        db.execute("UPDATE actions SET expires_at = ? WHERE expires_at", (deadline,))
    return Owner("acme", workflow_id)


async def test_the_workflow_that_awaited_approval_finishes_and_the_audit_chain_goes_on(shop, notes):
    owner, allow = sign_anew(shop.state), [LIST_RULE, REFUND_RULE | {"approval": True}]
    service = await shop.start(ScriptedModel(REPORT), allow=allow, template={"capsules": ["policy"]})
    head = service.reader.audit(Viewer("acme"), 1, 0).head

    shop.approve(owner, service.reader.workflow(owner).actions[-1])

    assert ((await shop.ended(owner)).result, shop.effects) == ("Refunded.", [REFUND])
    assert verify(service.reader.audit(Viewer("acme"), 100, 0).data, [head.hash]).head.number > head.number


async def test_its_memory_and_its_session_go_on(notes):
    assert (notes.get("policy").text, notes.get("policy").version) == ("Refunds take two days.", 2)
    assert notes.document("# Fees\n\nA is 1.\n\nB is 2.").passages.unchanged == 2
    sessions = SessionStore(notes.store.engine)
    (head,) = sessions.page(Viewer("acme", "ann"), None, 10).data
    conversation = sessions.read(Viewer("acme", "ann"), head.id).conversation
    assert [each.content for each in conversation.shown(sessions.recollect(conversation))] == ["Hi", "Hello"]
    assert head.id in notes.correct("policy", "Refunds take a day.").stale


async def test_its_erasure_is_still_known_by_its_key_and_gives_no_name_away(shop, notes):
    (stored,) = rows_of(shop.state / "memplane.db")["erasures"]
    assert erasure.erase(notes.store, CURATOR, ErasureRequest(subject="zoe"), "erase-key").id == stored["id"]
    erasure.compact(notes.store.engine)
    assert files_with(shop.state, digest_of(["zoe", "zoe.md"])[:24]) == files_with(shop.state, "erase-key") == []


@pytest.mark.parametrize("is_imported", [False, True])
async def test_its_shared_findings_are_kept_and_not_recalled_until_shared(shop, notes, monkeypatch, is_imported):
    def call(path, body):
        capsules = Import.model_validate_json(json.dumps(body)).capsules
        return dict(archive.import_records(notes.store, CURATOR, capsules))

    def listed(author):
        with notes.store.engine.connect() as db:
            return {each.kind: each for each in listing.page(db, author, Listing(subject="ann"), time.time()).data}

    texts = {kind: each.text for kind, each in listed(CURATOR).items()}
    if is_imported:
        notes = Notes(shop.folder / "copy")
        monkeypatch.setattr(memory_archive.Api, "from_environment", lambda: SimpleNamespace(call=call))
        memory_archive.import_capsules(shop.folder / "capsules.parquet")
    finding, report = (listed(CURATOR)[kind] for kind in ("finding", "summary"))
    assert {kind: each.text for kind, each in listed(CURATOR).items()} == texts
    assert (finding.status, report.status) == ("unshared", "unshared")
    assert listed(Author("acme", may_curate=False)).keys() == {"note", "document", "passage"}
    notes.store.embed_due()
    assert not {finding.id, report.id} & set(notes.search("ann-2 orders", "bob"))

    assert notes.store.share(CURATOR, finding.id).status == "valid"

    notes.store.embed_due()
    assert {finding.id, report.id} & set(notes.search("ann-2 orders", "bob")) == {finding.id}
