"""Takes out of a session what its model wrote with erased capsules before it. People's own messages stay."""

from collections.abc import Collection

import sqlalchemy as sql

from memplane.memory.capsule import Ref
from memplane.memory.sessions import responses
from memplane.memory.sessions.cached_prompt import CachedPrompt
from memplane.memory.sessions.conversation import Body, new_tag, without_arguments
from memplane.storage.session_tables import directives, messages, reads, sessions

ERASED = "[This reply rested on memory that has since been erased.]"


def redact(db: sql.Connection, session_id: str, refs: Collection[Ref], gone: Collection[str]) -> None:
    """`gone` are the ids that no capsule has now. A turn that is under way is not kept."""
    own = {"session_id": session_id}
    replies = set[int]()
    for read in db.execute(reads.select().filter_by(**own)).all():
        if Ref(id=read.id, version=read.version) in refs:
            replies.update(range(read.first_reply, read.end_reply))
            db.execute(reads.delete().filter_by(**own, id=read.id, version=read.version))
    for message in db.execute(messages.select().filter_by(**own)).all():
        one = messages.update().filter_by(**own, number=message.number)
        if message.origin == "model" and message.number in replies:
            db.execute(one.values(body=_emptied(message.body), origin="erased"))
        if (kept := [each for each in message.capsules if each not in gone]) != message.capsules:
            db.execute(one.values(capsules=kept))
    responses.drop_output(db, session_id, replies)
    for number, entry in db.execute(sql.select(*directives.c["number", "entry"]).filter_by(**own)).all():
        if any(each in gone for each in entry["capsules"]):  # The messages stand for themselves again.
            undone = entry | {"is_undone": True, "capsules": [], "transcripts": []}
            db.execute(directives.update().filter_by(**own, number=number).values(entry=undone))
    settings = db.execute(sql.select(sessions.c.settings).filter_by(id=session_id)).scalar_one()
    opening = {each: since for each, since in settings["capsules"].items() if each not in gone}
    db.execute(
        sessions.update()
        .filter_by(id=session_id)
        .values(
            settings=settings | {"capsules": opening},
            basis=CachedPrompt().model_dump_json().encode(),
            tag=new_tag(),
            revision=sessions.c.revision + 1,
            holder=None,
            held_until=0,
        )
    )


def _emptied(reply: Body) -> Body:
    emptied = {"role": reply["role"], "content": ERASED}
    if calls := reply.get("tool_calls"):
        return without_arguments(emptied | {"tool_calls": calls}, [call.get("id") for call in calls])
    return emptied
