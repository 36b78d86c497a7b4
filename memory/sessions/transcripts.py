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


def transcribe(slots: Sequence[Slot]) -> str:
    lines = []
    for slot in slots:
        if slot.status == "summarized":
            lines += [f"Earlier: {entry.text}" for entry in slot.summaries]
        elif slot.body:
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
    tenant, subject = conversation.tenant, conversation.subject or conversation.family or f"chat_{digest_of(text)[:24]}"
    capsule_id = f"cap_{digest_of(['transcript', subject, text, [dict(ref) for ref in sources]])[:24]}"
    with store.revise(tenant) as revision:
        db, now_s = revision.db, revision.now_s
        known = rows.find(db, tenant, [capsule_id]).get(capsule_id)
        if not known or (known.kind, known.subject, rows.status_of(known, now_s)) != ("transcript", subject, "valid"):
            capsule_id, provenance = new_id("cap") if known else capsule_id, {"session": conversation.id}
            found = rows.usable(db, tenant, subject, sources, now_s)
            revision.write([Draft(capsule_id, "transcript", subject, text, "untrusted", provenance, found)])
            known = rows.find(db, tenant, [capsule_id])[capsule_id]
        own(db, conversation, rows.ref_of(known))
        made = rows.dependents(db, tenant, [capsule_id]).values()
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
