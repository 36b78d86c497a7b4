"""Keeps conversations in SQL, and lets one turn at a time change each. Its calls block."""

import json
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import sqlalchemy as sql

from memplane.kvpool.index.keys import Key
from memplane.memory import prompt, purge_log, rows
from memplane.memory.access import Viewer
from memplane.memory.capsule import Ref
from memplane.memory.sessions import responses
from memplane.memory.sessions.cached_prompt import CachedPrompt
from memplane.memory.sessions.conversation import Conversation, CurrentCapsules, LoggedDirective, Message, Read
from memplane.memory.sessions.schema import (
    MAX_LOG_ENTRIES,
    MAX_MESSAGES,
    MAX_SESSION_CHARS,
    Policies,
    SessionHead,
    SessionPage,
)
from memplane.storage import session_tables
from memplane.storage.database import Row, lock_tenant, upsert
from memplane.storage.records import digest_of, key_reused, new_id
from memplane.storage.session_tables import sessions
from memplane.wire.errors import ApiError

HOLD_S = 15.0  # If its ingress dies, a session is free again after this long.
_HEADS = sql.select(*(column for column in sessions.c if column.name not in ("settings", "basis")))
# Every turn runs these, and building a statement costs more than running it.
_SESSION = sql.bindparam("session", type_=sessions.c.id.type)
_BY_ID = sessions.select().filter_by(id=_SESSION)
_HEAD_BY_ID = _HEADS.filter_by(id=_SESSION)
_TAG = sql.select(sessions.c.tag).filter_by(id=_SESSION)
_INSERT = sessions.insert().returning(sessions)
_UPDATE = sessions.update().filter_by(id=_SESSION)
_UPDATE_FREE = _UPDATE.where(sessions.c.held_until <= sql.bindparam("now_s")).returning(sessions)
_UPDATE_HELD = _UPDATE.filter_by(holder=sql.bindparam("turn"))


@dataclass
class Stored:
    """A conversation, and what SQL had of it when it was read."""

    conversation: Conversation
    row: Row
    holder: str | None = None
    log: Sequence[LoggedDirective] = ()
    reads: dict[Ref, Read] = field(default_factory=dict)
    branches: set[str] = field(default_factory=set)
    pins: Sequence[LoggedDirective] = ()
    new_branches: list[bytes] = field(default_factory=list)
    response: responses.NewResponse | None = None
    rewritten: int | None = None
    """The number of an earlier message that has lost some of its words."""


def no_such_session() -> ApiError:
    return ApiError(
        404, "There is no session with that id and subject. Give its subject if it has one, and otherwise none."
    )


class SessionStore:
    def __init__(self, engine: sql.Engine) -> None:
        self._engine = engine

    def create(self, new: Conversation, key: str | None, digest: str, parent: Row | None = None) -> str:
        with self._engine.begin() as db:
            lock_tenant(db, new.tenant)
            return _find_made(db, new.tenant, key, digest) or _insert(db, new, parent, key, digest)

    def create_and_take(self, new: Conversation, parent: Row | None = None) -> Stored:
        with self._engine.begin() as db:
            lock_tenant(db, new.tenant)
            return _read(db, _hold(db, _insert(db, new, parent)), is_held=True)

    def read(self, viewer: Viewer, session_id: str) -> Stored:
        while True:
            with self._engine.connect() as db:
                stored = _read(db, _find(db, viewer, session_id))
                if db.scalar(sql.select(sessions.c.revision).filter_by(id=session_id)) == stored.row.revision:
                    return stored

    def take(self, viewer: Viewer, session_id: str) -> Stored:
        """Follow with `save` or `release`, and meanwhile `keep_holding`."""
        with self._engine.begin() as db:
            _find(db, viewer, session_id, _HEAD_BY_ID)
            row = _hold(db, session_id)
        with self._engine.connect() as db:
            return _read(db, row, is_held=True)

    def keep_holding(self, stored: Stored) -> None:
        with self._engine.begin() as db:
            _update_held(db, stored, held_until=time.time() + HOLD_S)

    def release(self, stored: Stored) -> None:
        with self._engine.begin() as db:
            _update_held(db, stored, holder=None, held_until=0)

    def save(self, stored: Stored) -> None:
        """And let go of it. Raises ApiError."""
        with self._engine.begin() as db:
            lock_tenant(db, stored.row.tenant)
            if not _update_held(db, stored, holder=None, held_until=0):
                raise ApiError(
                    409,
                    "An erasure or a takeover reached the session during this turn, which is not kept. Read it again.",
                )
            _write(db, stored)
        stored.holder = None

    def save_warmed(self, stored: Stored) -> None:
        """Only if nothing else has changed it."""
        with self._engine.begin() as db:
            same = sessions.update().filter_by(id=stored.row.id, revision=stored.row.revision, holder=None)
            if db.execute(same.values(basis=stored.conversation.cached.model_dump_json().encode())).rowcount:
                _write_log(db, stored)

    def note_branches(self, stored: Stored, chains: Collection[Sequence[Key]]) -> bool:
        """Call before their KV is computed. False if an erasure has reached the session."""
        packed = {digest_of(keys.hex()): keys for keys in map(b"".join, chains)}
        if new := packed.keys() - stored.branches:
            with self._engine.begin() as db:
                lock_tenant(db, stored.row.tenant)
                if _is_erased(db, stored.row):
                    return False
                for digest in new:
                    upsert(
                        db,
                        session_tables.branches,
                        {"session_id": stored.row.id, "digest": digest, "chunk_keys": packed[digest]},
                    )
            stored.branches |= new
        stored.new_branches += packed.values()
        return True

    def purge_if_erased(self, stored: Stored) -> None:
        """An erasure does not bar a session's keys, so a prompt that ran through it may have stored them again."""
        with self._engine.begin() as db:
            if _is_erased(db, stored.row):
                branches = purge_log.Branches(stored.new_branches, [stored.row.tag])
                purge_log.append(db, stored.row.tenant, {}, stored.row.updated_at, branches)

    def page(self, viewer: Viewer, after: str | None, limit: int, model: str | None = None) -> SessionPage:
        """Newest first."""
        query = _HEADS.filter_by(tenant=viewer.tenant, expires_at=None).where(viewer.listing(sessions.c.subject))
        if model is not None:
            query = query.where(sessions.c.model == model)
        with self._engine.connect() as db:
            if after is not None:
                query = query.where(sessions.c.number < _find(db, viewer, after, _HEAD_BY_ID).number)
            found = db.execute(query.order_by(sessions.c.number.desc()).limit(limit + 1)).all()
        return SessionPage(data=list(map(head_of, found[:limit])), has_more=len(found) > limit)

    def recollect(self, conversation: Conversation) -> CurrentCapsules:
        if not conversation.uses_memory:
            return CurrentCapsules({})
        tenant = conversation.tenant
        subject = conversation.subject
        ids = conversation.capsule_ids()
        with self._engine.connect() as db:
            found = rows.find(db, tenant, ids | {ref.id for ref in conversation.reads})
            now_s = time.time()
            valid = {row.id: row for row in found.values() if rows.status_of(row, now_s) == "valid"}
            entries = {
                each: list(map(prompt.Entry.of, prompt.with_passages(db, valid[each], now_s)))
                for each in ids & valid.keys()
            }
        outdated = conversation.reads.keys() - map(rows.ref_of, valid.values())
        return CurrentCapsules(
            entries, prompt.ensure_seal(self._engine, tenant, subject) if subject else None, outdated
        )


def head_of(row: Row) -> SessionHead:
    derived = {"subject": row.subject or None, "forked_from": row.ancestors[-1] if row.ancestors else None}
    return SessionHead.model_validate(row._asdict() | derived)


def check_size(conversation: Conversation, row: Row | None = None) -> int:
    """Returns how many characters its messages have. Raises ApiError."""
    first, num_chars = (
        (row.num_messages, row.num_chars) if row and row.num_messages <= len(conversation.messages) else (0, 0)
    )
    num_chars += sum(len(json.dumps(message.body, ensure_ascii=False)) for message in conversation.messages[first:])
    edited = sum(len(entry.content or "") for entry in conversation.log)
    if (
        len(conversation.messages) > MAX_MESSAGES
        or len(conversation.log) > MAX_LOG_ENTRIES
        or num_chars + edited > MAX_SESSION_CHARS
    ):
        raise ApiError(
            413,
            f"A session holds at most {MAX_MESSAGES:,} messages, {MAX_LOG_ENTRIES:,} directives and "
            f"{MAX_SESSION_CHARS:,} characters. Go on in a new one.",
        )
    return num_chars


def _insert(db: sql.Connection, new: Conversation, parent: Row | None, key: str | None = None, digest: str = "") -> str:
    if parent and _is_erased(db, parent):
        raise no_such_session()
    session_id = new_id("ses")
    new = replace(new, id=session_id, family=parent.family if parent else session_id)
    head = {name: getattr(new, name) for name in ("id", "tenant", "subject", "tag", "family")}
    head |= {"ancestors": [*parent.ancestors, parent.id] if parent else [], "created_at": time.time()}
    head |= {"idempotency_key": key, "request_digest": key and digest, "policies": new.policies.model_dump()}
    head |= _changing(new, 0) | {"revision": 0, "num_messages": 0}
    _write(db, Stored(new, db.execute(_INSERT, head).one()))
    return session_id


def _hold(db: sql.Connection, session_id: str) -> Row:
    now_s = time.time()
    hold = {"session": session_id, "now_s": now_s, "holder": new_id("turn"), "held_until": now_s + HOLD_S}
    if row := db.execute(_UPDATE_FREE, hold).first():
        return row
    raise ApiError(409, "The session is in the middle of another turn. Wait for its end, or fork the session.")


def _update_held(db: sql.Connection, stored: Stored, **values: object) -> bool:
    """False if the turn holds it no more."""
    return bool(db.execute(_UPDATE_HELD, {"session": stored.row.id, "turn": stored.holder or "", **values}).rowcount)


def _is_erased(db: sql.Connection, row: Row) -> bool:
    return db.scalar(_TAG, {"session": row.id}) != row.tag


def _find(db: sql.Connection, viewer: Viewer, session_id: str, query: Any = _BY_ID) -> Row:
    """A subject does not reach a shared session either, where others would read its turns."""
    row = db.execute(query, {"session": session_id}).first()
    if row is None or row.tenant != viewer.tenant or not viewer.lists(row.subject):
        raise no_such_session()
    return row


def _find_made(db: sql.Connection, tenant: str, key: str | None, digest: str) -> str | None:
    if key is None or not (row := db.execute(_HEADS.filter_by(idempotency_key=key, tenant=tenant)).first()):
        return None
    if row.request_digest != digest:
        raise key_reused()
    return row.id


@cache
def _select_own(table: sql.Table, columns: tuple[str, ...]) -> Any:
    return sql.select(*table.c[columns]).where(table.c.session_id == _SESSION).order_by(*table.primary_key)


def _read(db: sql.Connection, row: Row, *, is_held: bool = False) -> Stored:
    def own(table: sql.Table, *columns: str) -> Sequence[Row]:
        return db.execute(_select_own(table, columns), {"session": row.id}).all()

    log = [LoggedDirective.model_validate(entry) for (entry,) in own(session_tables.directives, "entry")]
    found = own(session_tables.reads, "id", "version", "first_reply", "end_reply", "is_own")
    reads = {Ref(id=capsule_id, version=version): Read(*read) for capsule_id, version, *read in found}
    conversation = Conversation(
        **{name: getattr(row, name) for name in ("tenant", "model", "subject", "id", "family", "tag", "expires_at")},
        **row.settings,
        policies=Policies.model_validate(row.policies),
        messages=[Message(*each) for each in own(session_tables.messages, "body", "capsules", "origin")],
        log=[entry.model_copy() for entry in log],
        reads=dict(reads),
        cached=CachedPrompt.model_validate_json(row.basis),
    )
    branches = {digest for (digest,) in own(session_tables.branches, "digest")}
    return Stored(conversation, row, row.holder if is_held else None, log, reads, branches, conversation.pins())


def _changing(conversation: Conversation, num_chars: int) -> dict[str, Any]:
    return {
        "updated_at": time.time(),
        "model": conversation.model,
        "held_until": 0,
        "expires_at": conversation.expires_at,
        "num_messages": len(conversation.messages),
        "num_chars": num_chars,
        "settings": {name: getattr(conversation, name) for name in ("tools", "fields", "capsules", "metadata")},
        "basis": conversation.cached.model_dump_json().encode(),
    }


def _write(db: sql.Connection, stored: Stored) -> None:
    conversation = stored.conversation
    row = stored.row
    own = {"session_id": stored.row.id}
    changing = _changing(conversation, check_size(conversation, row))
    db.execute(_UPDATE, changing | {"session": row.id, "revision": row.revision + 1})
    if len(conversation.messages) < row.num_messages:
        db.execute(
            session_tables.messages.delete()
            .filter_by(**own)
            .where(session_tables.messages.c.number >= len(conversation.messages))
        )
        responses.delete_from(db, row.id, len(conversation.messages))
    elif new := list(enumerate(conversation.messages))[row.num_messages :]:
        db.execute(
            session_tables.messages.insert(), [own | {"number": number, **message._asdict()} for number, message in new]
        )
    if stored.rewritten is not None:
        message = conversation.messages[stored.rewritten]
        db.execute(session_tables.messages.update().filter_by(**own, number=stored.rewritten).values(message._asdict()))
        responses.drop_output(db, row.id, [stored.rewritten])
    if stored.response:
        responses.write(db, row.id, stored.response)
    _write_log(db, stored)
    changed = {ref: read for ref, read in conversation.reads.items() if stored.reads.get(ref) != read}
    if {ref.id for ref in changed} - rows.find(db, row.tenant, {ref.id for ref in changed}).keys():
        raise ApiError(409, "A capsule of this turn was erased meanwhile, so the turn is not kept. Send it again.")
    for ref, read in changed.items():
        write_read(db, conversation, ref, read)


def write_read(db: sql.Connection, conversation: Conversation, ref: Ref, read: Read) -> None:
    which = {"session_id": conversation.id, "tenant": conversation.tenant, **dict(ref)}
    upsert(db, session_tables.reads, which | {"first_reply": read.first, "end_reply": read.end, "is_own": read.is_own})


def _write_log(db: sql.Connection, stored: Stored) -> None:
    for entry in stored.conversation.log:
        if entry.number >= len(stored.log) or entry != stored.log[entry.number]:
            upsert(
                db,
                session_tables.directives,
                {"session_id": stored.row.id, "number": entry.number, "entry": entry.model_dump(mode="json")},
            )
