"""The routes under /v1/capsules, /v1/documents and /v1/erasures."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request
from pydantic import BaseModel

from memplane.cluster.http.auth import Caller
from memplane.cluster.http.fair_route import FairRoute
from memplane.cluster.http.parameters import IdempotencyKey, Subject
from memplane.cluster.serving.memory.service import Memory
from memplane.memory import archive, documents, erasure, rows
from memplane.memory.archive_format import Import, Imported
from memplane.memory.capsule import (
    Author,
    Capsule,
    CapsulePage,
    Correction,
    Erasure,
    ErasureRequest,
    Listing,
    Match,
    MatchPage,
    NewCapsule,
    NewDocument,
    Receipt,
    Search,
    Withdrawal,
)
from memplane.storage.records import Name
from memplane.wire.errors import ApiError


async def _author(request: Request) -> Author:
    caller: Caller = request.state.caller
    caller.require("use", "curate")
    return Author(caller.tenant, caller.key_name, "curate" in caller.roles)


async def _curator(request: Request) -> Author:
    request.state.caller.require("curate")
    return await _author(request)


class LostNode(BaseModel, extra="forbid"):
    node: Name


Writer = Annotated[Author, Depends(_author)]
Curator = Annotated[Author, Depends(_curator)]


def memory_routes(memory: Memory, forget_requests: Callable[[str, str], Awaitable[None]]) -> APIRouter:
    """A route that is not `async` blocks, and gets a thread."""
    router, store = APIRouter(prefix="/v1", tags=["memory"], route_class=FairRoute), memory.store

    @router.post("/capsules", status_code=201)
    async def add_capsule(new: NewCapsule, author: Writer, idempotency_key: IdempotencyKey = None) -> Capsule:
        return await memory.add(author, new, idempotency_key)

    @router.get("/capsules")
    def list_capsules(author: Writer, wanted: Annotated[Listing, Query()]) -> CapsulePage:
        """The shared ones and the subject's, newest first. For the next page, pass the last id as `after`."""
        with store.engine.connect() as db:
            place = wanted.subject, wanted.depends_on, wanted.after, wanted.limit
            return rows.page(db, author, *place, time.time(), wanted.kind, wanted.trust)

    @router.post("/capsules/search")
    async def search_capsules(search: Search, author: Writer) -> MatchPage:
        """Valid capsules that bear on the query, the most relevant first. Copies count once."""
        wanted = author.tenant, search.subject or "", search.query, search.limit + 1
        found, now_s = await asyncio.to_thread(memory.prompts.search, *wanted), time.time()
        data = [
            Match(**dict(rows.as_capsule(each.row, now_s)), relevance=each.relevance, copies=list(each.copies))
            for each in found
        ]
        return MatchPage(data=data[: search.limit], has_more=len(data) > search.limit)

    @router.get("/capsules/{capsule_id}")
    def get_capsule(capsule_id: str, author: Writer, subject: Subject = None) -> Capsule:
        return rows.as_capsule(store.get(author, capsule_id, subject), time.time())

    @router.get("/capsules/{capsule_id}/versions")
    def list_versions(capsule_id: str, author: Writer, subject: Subject = None) -> CapsulePage:
        """Oldest first."""
        with store.engine.connect() as db:
            versions = rows.versions(db, rows.managed(db, author, capsule_id, subject), time.time())
        return CapsulePage(data=versions, has_more=False)

    @router.post("/capsules/{capsule_id}/correct")
    async def correct_capsule(capsule_id: str, correction: Correction, author: Writer) -> Receipt:
        """Write its next version. All that was derived from the last goes stale, and its KV is purged."""
        seen = await asyncio.to_thread(store.get, author, capsule_id, correction.subject)
        if seen.kind == "document":
            return await memory.acknowledge(
                await memory.write(documents.correct_document, store, author, seen, correction)
            )
        return await memory.acknowledge(await memory.write(store.correct, author, seen, correction))

    @router.post("/capsules/{capsule_id}/expire")
    async def expire_capsule(capsule_id: str, author: Writer, request: Withdrawal | None = None) -> Receipt:
        """Close its window now. Its text is kept."""
        return await memory.acknowledge(await memory.write(store.expire, author, capsule_id, request or Withdrawal()))

    @router.post("/capsules/{capsule_id}/distrust")
    async def distrust_capsule(capsule_id: str, author: Writer, request: Withdrawal | None = None) -> Receipt:
        """Label it untrusted. All that was derived from it goes stale."""
        return await memory.acknowledge(await memory.write(store.distrust, author, capsule_id, request or Withdrawal()))

    @router.post("/capsules/{capsule_id}/share")
    async def share_capsule(capsule_id: str, author: Curator) -> Capsule:
        """Let every subject recall a finding or a report that is `unshared`."""
        return await memory.write(store.share, author, capsule_id)

    @router.post("/documents")
    async def add_document(new: NewDocument, author: Writer) -> Receipt:
        """Split a text into passages. Sending the same again changes nothing."""
        return await memory.acknowledge(await memory.write(documents.add_document, store, author, new))

    @router.get("/archive")
    def export_capsules(author: Curator, after: Annotated[int, Query(ge=0, lt=2**31)] = 0) -> archive.ArchivePage:
        """Every subject's capsules, with their history. For the next page, pass this one's `after`."""
        return archive.export_page(store.engine, author.tenant, after)

    @router.post("/archive")
    async def import_capsules(batch: Import, author: Curator) -> Imported:
        """All or none. Sources come before what depends on them. A capsule that is here already is passed over."""
        return await memory.write(archive.import_records, store, author, batch.capsules)

    @router.post("/erasures")
    async def erase(request: ErasureRequest, author: Writer, idempotency_key: IdempotencyKey = None) -> Erasure:
        """Remove every version, all that was derived from it, and its KV. With `dry_run`, only say what that is."""
        record = await memory.write(erasure.erase, store, author, request, idempotency_key)
        if request.subject and not request.dry_run:
            await forget_requests(author.tenant, request.subject)
        return await memory.report(record, waits=True)

    @router.get("/erasures/{erasure_id}")
    async def get_erasure(erasure_id: str, author: Writer) -> Erasure:
        entry = await asyncio.to_thread(erasure.find_erasure, store.engine, author.tenant, erasure_id)
        return await memory.report(entry, waits=False)

    @router.post("/cluster/write-off")
    def write_off_node(lost: LostNode, request: Request) -> dict[str, str]:
        """Declare that the disks of a node that has left are destroyed, so that no erasure waits for them."""
        request.state.caller.require("admin")
        if not memory.log.write_off(lost.node):
            raise ApiError(404, "No node of that id has left with a disk. Take one from `pending_nodes`.", param="node")
        return {"status": "written_off"}

    return router
