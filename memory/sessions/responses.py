"""Stored responses in SQL. Each is a reply in a session, and goes when that does. Its calls block."""

import json
import time
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sql

from memplane.memory.access import Viewer
from memplane.memory.capsule import Ref
from memplane.memory.sessions.conversation import Body, Read
from memplane.memory.sessions.schema import MAX_SESSION_CHARS
from memplane.storage.database import Row, batches
from memplane.storage.session_tables import output_items, reads, responses, sessions
from memplane.wire.errors import ApiError

ITEMS_PER_QUERY = 100


class NewResponse(NamedTuple):
    response: Body
    number: int
    history_digest: str | None


class Referenced(NamedTuple):
    item: Body
    read: list[Ref]
    """The capsules that the model had before it."""


def write(db: sql.Connection, session_id: str, new: NewResponse) -> None:
    place = {"session_id": session_id, "number": new.number}
    body = {name: value for name, value in new.response.items() if name != "output"}
    db.execute(responses.insert(), place | {"id": body["id"], "history_digest": new.history_digest, "body": body})
    for position, item in enumerate(new.response["output"]):
        db.execute(output_items.insert(), place | {"position": position, "id": item["id"], "item": _light(item)})


def _light(item: Body) -> Body:
    """Log-probabilities are a hundred times the size of their text."""
    if item["type"] != "message":
        return item
    return item | {"content": [part | {"logprobs": None} for part in item["content"]]}


def delete_from(db: sql.Connection, session_id: str, first: int) -> None:
    for table in (responses, output_items):
        db.execute(table.delete().filter_by(session_id=session_id).where(table.c.number >= first))


def drop_output(db: sql.Connection, session_id: str, numbers: Collection[int]) -> None:
    """Of replies that have lost words. A digest would confirm a guess at those."""
    own = output_items.delete().filter_by(session_id=session_id)
    for some in batches(numbers):
        db.execute(own.where(output_items.c.number.in_(some)))
    db.execute(responses.update().filter_by(session_id=session_id).values(history_digest=None))


class ResponseStore:
    def __init__(self, engine: sql.Engine) -> None:
        self._engine = engine

    def find(self, viewer: Viewer, response_id: str, param: str | None = None) -> Row:
        with self._engine.connect() as db:
            row = db.execute(_of_tenant(responses, viewer.tenant).where(responses.c.id == response_id)).first()
        if row is None or not viewer.lists(row.subject):
            message = f"There is no response {response_id[:80]!r} of that subject. It was not stored, or is gone."
            raise ApiError(404, f"{message} Send the earlier turns in `input`.", param=param)
        return row

    def find_by_history(self, tenant: str, digest: str) -> Row | None:
        """One that is still the last of its session."""
        query = _of_tenant(responses, tenant).where(responses.c.history_digest == digest)
        with self._engine.connect() as db:
            return db.execute(query.where(responses.c.number + 1 == sessions.c.num_messages).limit(1)).first()

    def referenced(self, tenant: str, subject: str, ids: Sequence[str]) -> dict[str, Referenced]:
        """Raises ApiError."""
        counts = Counter(ids)
        num_chars = 0
        found = []
        query = _of_tenant(output_items, tenant).where(sessions.c.subject == subject)
        with self._engine.connect() as db:
            for some in batches(counts, ITEMS_PER_QUERY):
                for row in db.execute(query.where(output_items.c.id.in_(some))):
                    num_chars += counts[row.id] * len(json.dumps(row.item, ensure_ascii=False))
                    found.append(row)
                if num_chars > MAX_SESSION_CHARS:
                    raise ApiError(413, f"The referenced items pass {MAX_SESSION_CHARS:,} characters. Send fewer.")
            by_session = {session_id: _reads(db, session_id) for session_id in {row.session_id for row in found}}
        return {
            row.id: Referenced(
                row.item, [ref for ref, read in by_session[row.session_id] if read.first <= row.number < read.end]
            )
            for row in found
        }

    def outputs(self, session_id: str) -> dict[int, list[Body]]:
        """By the number of their message."""
        query = output_items.select().filter_by(session_id=session_id).order_by(*output_items.primary_key)
        outputs: dict[int, list[Body]] = {}
        with self._engine.connect() as db:
            for row in db.execute(query):
                outputs.setdefault(row.number, []).append(row.item)
        return outputs

    def last_other(self, response: Row) -> int | None:
        """The number of the last reply that another response of its session has."""
        others = (responses.c.session_id == response.session_id) & (responses.c.id != response.id)
        with self._engine.connect() as db:
            return db.scalar(sql.select(sql.func.max(responses.c.number)).where(others))

    def delete(self, response: Row) -> None:
        """A conversation keeps its items."""
        with self._engine.begin() as db:
            for table in [responses] if response.expires_at is None else [responses, output_items]:
                db.execute(table.delete().filter_by(session_id=response.session_id, number=response.number))

    def give_up_chain(self, session_id: str) -> None:
        """It expires now, unless a response has been stored in it."""
        is_empty = ~sql.exists().where(responses.c.session_id == session_id)
        with self._engine.begin() as db:
            db.execute(sessions.update().filter_by(id=session_id).where(is_empty).values(expires_at=time.time()))


def _of_tenant(table: sql.Table, tenant: str) -> Any:
    is_kept = sessions.c.expires_at.is_(None) | (sessions.c.expires_at > time.time())
    joined = table.join(sessions, sessions.c.id == table.c.session_id)
    columns = sql.select(table, *sessions.c["subject", "expires_at"])
    return columns.select_from(joined).where(sessions.c.tenant + "" == tenant, is_kept)


def _reads(db: sql.Connection, session_id: str) -> Sequence[tuple[Ref, Read]]:
    found = db.execute(reads.select().filter_by(session_id=session_id))
    return [(Ref(id=row.id, version=row.version), Read(row.first_reply, row.end_reply)) for row in found]
