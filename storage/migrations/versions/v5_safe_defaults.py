"""Holds back the findings that were shared unasked, and takes out what earlier erasures left."""

import hashlib
import json

import sqlalchemy as sql
from alembic import op

revision = "5"
down_revision = "4"


def upgrade() -> None:
    op.add_column("capsules", sql.Column("is_unshared", sql.Boolean, nullable=False, server_default=sql.false()))
    op.add_column("capsules", sql.Column("erase_at", sql.Double))
    op.create_index("capsules_by_kind", "capsules", ["kind", "subject", "tenant"])
    op.create_index("capsules_by_erasure", "capsules", ["erase_at"])
    op.add_column("purges", sql.Column("logged_at", sql.Double, nullable=False, server_default="0"))
    op.add_column("erasures", sql.Column("redacted", sql.JSON, nullable=False, server_default="[]"))
    db = op.get_bind()
    _hold_back_findings(db)
    _finish_erasures(db)


def _hold_back_findings(db: sql.Connection) -> None:
    """With all that may quote them. Another finding holds only what its own tool said."""
    shared = sql.text(
        "SELECT tenant, id, provenance FROM capsules WHERE subject = '' AND kind IN ('finding', 'summary')"
    )
    hold = sql.text(
        "UPDATE capsules SET is_unshared = true, embedder = NULL, embedding = NULL WHERE tenant = :tenant AND id = :id"
    )
    dependents = sql.text(
        "SELECT c.tenant, c.id FROM capsule_links l "
        "JOIN capsules c ON c.tenant = l.tenant AND c.id = l.id AND c.version = l.version "
        "WHERE l.tenant = :tenant AND l.source_id = :id AND c.kind != 'finding' AND NOT c.is_unshared"
    )
    found = db.execute(shared.columns(provenance=sql.JSON))
    waiting = [{"tenant": row.tenant, "id": row.id} for row in found if "workflow" in row.provenance]
    while waiting:
        db.execute(hold, capsule := waiting.pop())
        waiting += (row._asdict() for row in db.execute(dependents, capsule))


def _finish_erasures(db: sql.Connection) -> None:
    """Digests, and ids that were made from text, would confirm a guess at that text."""
    db.execute(sql.text("UPDATE workflows SET token = '' WHERE is_erased"))
    erased = "SELECT id FROM workflows WHERE is_erased"
    db.execute(sql.text(f"UPDATE actions SET counted_digest = NULL, based_on = '[]' WHERE workflow_id IN ({erased})"))
    query = sql.text("SELECT id, idempotency_key, erased FROM erasures").columns(erased=sql.JSON)
    change = sql.text("UPDATE erasures SET idempotency_key = :key, erased = :ids, is_compacted = false WHERE id = :id")
    change = change.bindparams(sql.bindparam("ids", type_=sql.JSON))
    for erasure_id, key, ids in db.execute(query).all():
        digest = key and hashlib.sha256(json.dumps(key, ensure_ascii=False).encode()).hexdigest()
        drawn = [each for each in ids if each.startswith(("ses_", "wf_"))]
        db.execute(change, {"id": erasure_id, "key": digest, "ids": drawn})
