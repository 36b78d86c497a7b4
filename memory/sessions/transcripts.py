"""The capsules that hold messages which are to be summarised, so that the summary has something to depend on."""

import json
from collections.abc import Callable, Sequence

import sqlalchemy as sql

from memplane.memory import rows
from memplane.memory.capsule import MAX_TEXT_CHARS, Ref
from memplane.memory.revision import Draft
from memplane.memory.sessions import quoting
from memplane.memory.sessions.conversation import Conversation, Read, Slot, text_of
from memplane.memory.sessions.store import no_such_session, write_read
from memplane.memory.store import Store
from memplane.storage.records import digest_of, new_id

KEPT_S = 3600
"""At least, after its last use, for one that no session owns."""


def transcribe(slots: Sequence[Slot]) -> str:
    lines = []
    for slot in slots:
        if slot.status == "summarized":
            lines += [f"Earlier: {entry.text}" for entry in slot.summaries]
        elif slot.body and slot.status != "stale":  # Its calls may quote a version that is no source of this.
            calls = [json.dumps(call.get("function"), ensure_ascii=False) for call in slot.body.get("tool_calls") or ()]
            lines.append(" ".join([f"{slot.body['role']}:", text_of(slot.body), *calls]))
    return "\n".join(lines)


def divide(text: str, fits: Callable[[str], bool]) -> list[str]:
    """In halves, between lines where it can, until each piece fits."""
    if len(text) < 2 or (len(text) <= MAX_TEXT_CHARS and fits(text)):
        return [text] if text.strip() else []
    middle = text.find("\n", len(text) // 2, 3 * len(text) // 4) + 1 or len(text) // 2
    return divide(text[:middle], fits) + divide(text[middle:], fits)


def write(store: Store, conversation: Conversation, text: str, sources: Sequence[Ref]) -> tuple[Ref, str, str | None]:
    """Returns the transcript, its subject, and the summary that it has already. Raises ApiError.

    A request without a session sends the same messages again at each turn, so the same words get the same capsule.
    """
    tenant = conversation.tenant
    subject = conversation.subject or conversation.family or f"chat_{digest_of(text)[:24]}"
    with store.revise(tenant) as revision:
        db = revision.db
        now_s = revision.now_s
        based_on = list(map(dict, sources))
        # On the hour, so that few erasures take them all.
        erase_at = None if conversation.id else (now_s // KEPT_S + 2) * KEPT_S
        known = None
        for row in rows.of_kind(db, tenant, subject, "transcript", text):
            is_alike = row.based_on == based_on and (row.erase_at is None) == (erase_at is None)
            known = row if is_alike and rows.status_of(row, now_s) == "valid" else known
        if not known:
            found = rows.usable(db, tenant, subject, sources, now_s)
            provenance = {"session": conversation.id}
            draft = Draft(new_id("cap"), "transcript", subject, text, "untrusted", provenance, found)
            revision.write([draft])
            known = rows.find(db, tenant, [draft.id])[draft.id]
        revision.update([{"id": known.id, "erase_at": erase_at}])
        own(db, conversation, rows.ref_of(known))
        made = rows.dependents(db, tenant, [known.id]).values()
        summaries = (
            row.id
            for row in made
            if row.kind == "summary" and len(row.based_on) == 1 and rows.status_of(row, now_s) == "valid"
        )
        return rows.ref_of(known), subject, next(summaries, None)


def own(db: sql.Connection, conversation: Conversation, ref: Ref) -> None:
    """At once, so that erasing the session finds it even if this turn fails."""
    conversation.reads[ref] = read = conversation.reads.get(ref, Read(0, 0))._replace(is_own=True)
    if conversation.id:
        if not quoting.find(db, conversation.tenant, [conversation.id]):
            raise no_such_session()
        write_read(db, conversation, ref, read)
