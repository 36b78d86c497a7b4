"""What a model may do with memory. It chooses the arguments, so none of them names a subject or asks for trust."""

import asyncio
from collections.abc import Sequence

from pydantic import BaseModel, Field

from memplane.cluster.serving.memory.service import Memory
from memplane.memory import erasure, prompt, rows
from memplane.memory.capsule import Author, Correction, ErasureRequest, Id, NewCapsule, Text
from memplane.storage.database import Row
from memplane.storage.records import digest_of
from memplane.wire.errors import ApiError

SOURCE = "mcp"
MAX_SHOWN = 5
MAX_SHOWN_CHARS = 200


class SearchArguments(BaseModel, extra="forbid"):
    query: Text = Field(description="A question, or words that the entry would hold.")
    limit: int = Field(5, ge=1, le=20, description="The most entries to return.")


class AddArguments(BaseModel, extra="forbid"):
    text: Text = Field(description="One fact, written so that it can be understood alone.")


class CorrectArguments(BaseModel, extra="forbid"):
    id: Id = Field(description="The entry's id.")
    version: int = Field(ge=1, lt=1 << 31, description="The version that you read.")
    text: Text = Field(description="The whole new text, which replaces the old.")


class ForgetArguments(BaseModel, extra="forbid"):
    id: Id = Field(description="The entry's id.")
    confirm: str | None = Field(None, description="Leave it out, unless this tool has asked for it.")


class MemoryTools:
    """Of one connection. Each returns text for the model, or raises ApiError."""

    def __init__(self, memory: Memory, author: Author, subject: str | None) -> None:
        self._memory = memory
        self._author = author
        self._subject = subject

    async def search(self, arguments: SearchArguments) -> str:
        found = await asyncio.to_thread(
            self._memory.prompts.search, self._author.tenant, self._subject or "", arguments.query, arguments.limit
        )
        return prompt.render([_entry(each.row, each.copies) for each in found]) or "Memory holds nothing on that."

    async def add(self, arguments: AddArguments) -> str:
        self._need_writer()
        new = NewCapsule(text=arguments.text, subject=self._subject, trust="untrusted", source=SOURCE)
        capsule = await self._memory.add(self._author, new, None)
        return f"Stored as id {capsule.id}, version {capsule.version}."

    async def correct(self, arguments: CorrectArguments) -> str:
        memory = self._memory
        seen = await self._changeable(arguments.id)
        correction = Correction(
            text=arguments.text, if_version=arguments.version, subject=self._subject, trust="untrusted", source=SOURCE
        )
        receipt = await memory.acknowledge(await memory.write(memory.store.correct, self._author, seen, correction))
        return f"Corrected id {receipt.id}. It is now at version {receipt.version}."

    async def forget(self, arguments: ForgetArguments) -> str:
        row = await self._changeable(arguments.id)
        planned = await self._erase(row, dry_run=True)
        # Only one who has been told of the reach can know the code, and it changes as the reach does.
        code = digest_of([row.tag, sorted(planned.erased), sorted(planned.redacted)])[:8]
        if (len(planned.erased) > 1 or planned.redacted) and arguments.confirm != code:
            raise ApiError(
                409,
                f"Nothing was forgotten. With it would go {_reach(planned)}. "
                f'If that is what the user wants, call again with "confirm": "{code}".'
                + await asyncio.to_thread(self._show, planned),
            )
        record = await self._erase(row, dry_run=False)
        report = await self._memory.report(record, waits=True)
        beyond = f", and {_reach(record)}" if len(record.erased) > 1 or record.redacted else ""
        return f"Forgot id {row.id}{beyond}. The erasure {report.id} is {report.status}."

    def _need_writer(self) -> None:
        if not self._subject and not self._author.may_curate:
            raise ApiError(
                403,
                "This connection only searches. For changes, the user must add ?subject=NAME to the server's URL, "
                "or use a key with the role 'curate'.",
            )

    async def _changeable(self, capsule_id: str) -> Row:
        self._need_writer()
        # A curator who names no subject would reach every subject's.
        reader = self._author._replace(may_curate=False)
        row = await asyncio.to_thread(self._memory.store.get, reader, capsule_id, self._subject)
        if row.kind in rows.NOT_RECALLED:
            raise ApiError(400, f"That is a whole {row.kind}. Name one entry that a search returned.")
        if self._subject and not row.subject:
            raise ApiError(403, "That entry is shared by all users. Add a note for this user, or ask a curator.")
        return row

    async def _erase(self, row: Row, *, dry_run: bool) -> erasure.Record:
        # A key that may erase a whole subject may erase a part of it, and `_changeable` has shown that this is one.
        eraser = self._author._replace(may_curate=True)
        request = ErasureRequest(ids=[row.id], dry_run=dry_run)
        return await self._memory.write(erasure.erase, self._memory.store, eraser, request)

    def _show(self, planned: erasure.Record) -> str:
        """The start of some derived entries, of those that this connection could find. It blocks."""
        with self._memory.store.engine.connect() as db:
            derived = rows.find(db, self._author.tenant, planned.derived).values()
        own = [row for row in derived if row.subject == (self._subject or "") and not row.is_unshared]
        entries = [_entry(row) for row in own if row.kind not in rows.NOT_RECALLED][:MAX_SHOWN]
        starts = [entry._replace(text=entry.text[:MAX_SHOWN_CHARS]) for entry in entries]
        return f" Some of them begin:\n{prompt.render(starts)}" if starts else ""


def _entry(row: Row, copies: Sequence[str] = ()) -> prompt.Entry:
    tag = f"id {row.id}, version {row.version}"
    if copies:
        tag += f", stored again as {' '.join(copies)}"
    return prompt.Entry.of(row)._replace(tag=tag if row.subject else f"{tag}, shared")


def _reach(record: erasure.Record) -> str:
    counts = {
        "entries that were derived from it": len(record.erased) - 1,
        "the replies written with it in conversations and workflows": len(record.redacted),
    }
    return " and ".join(f"{what} ({count})" for what, count in counts.items() if count)
