"""The routes under /v1/capsules, /v1/documents and /v1/erasures."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Annotated

from fastapi import APIRouter, Depends, Path, Query, Request
from pydantic import BaseModel, Field

from memplane.cluster.http.auth import Caller
from memplane.cluster.http.fair_route import FairRoute
from memplane.cluster.http.parameters import IdempotencyKey, Subject
from memplane.cluster.serving.memory.service import Memory
from memplane.memory import archive, documents, erasure, graph, listing, rows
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
from memplane.memory.graph_schema import Graph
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
    node: Name = Field(description="An id from the `pending_nodes` of an erasure.")


Writer = Annotated[Author, Depends(_author)]
Curator = Annotated[Author, Depends(_curator)]
CapsuleId = Annotated[str, Path(description="The capsule's id.")]


def memory_routes(memory: Memory, forget_requests: Callable[[str, str], Awaitable[None]]) -> APIRouter:
    """A route that is not `async` blocks, and gets a thread."""
    router = APIRouter(prefix="/v1", tags=["memory"], route_class=FairRoute)
    store = memory.store

    @router.post("/capsules", status_code=201)
    async def add_capsule(new: NewCapsule, author: Writer, idempotency_key: IdempotencyKey = None) -> Capsule:
        """Add a note, or have a model summarise other capsules.

        Needs the role `use` for a subject's capsule, and `curate` for a shared one. It answers 201. An id that is taken
        gets a 409. A cycle or an unknown source is refused. A capsule that is derived from a subject's becomes that
        subject's.
        """
        return await memory.add(author, new, idempotency_key)

    @router.get("/capsules")
    def list_capsules(author: Writer, wanted: Annotated[Listing, Query()]) -> CapsulePage:
        """List capsules, newest first.

        Needs the role `use` or `curate`. The list holds the shared capsules, and those of the subject that you name.
        Only a curator sees those that are `unshared`. An unknown parameter gets a 400.
        """
        with store.engine.connect() as db:
            return listing.page(db, author, wanted, time.time())

    @router.post("/capsules/search")
    async def search_capsules(search: Search, author: Writer) -> MatchPage:
        """Search the valid capsules, the most relevant first.

        Needs the role `use` or `curate`. Capsules with the same text count once, and `copies` names the others.
        """
        wanted = author.tenant, search.subject or "", search.query, search.limit + 1
        found = await asyncio.to_thread(memory.prompts.search, *wanted)
        now_s = time.time()
        data = [
            Match(**dict(rows.as_capsule(each.row, now_s)), relevance=each.relevance, copies=list(each.copies))
            for each in found
        ]
        return MatchPage(data=data[: search.limit], has_more=len(data) > search.limit)

    @router.get("/capsules/{capsule_id}")
    def get_capsule(capsule_id: CapsuleId, author: Writer, subject: Subject = None) -> Capsule:
        """Show a capsule as it is now.

        Needs the role `use` or `curate`. A curator reaches every subject's capsule by its id alone.
        """
        return rows.as_capsule(store.get(author, capsule_id, subject), time.time())

    @router.get("/capsules/{capsule_id}/versions")
    def list_versions(capsule_id: CapsuleId, author: Writer, subject: Subject = None) -> CapsulePage:
        """List every version of a capsule, oldest first.

        Needs the role `use` or `curate`.
        """
        with store.engine.connect() as db:
            versions = rows.versions(db, rows.managed(db, author, capsule_id, subject), time.time())
        return CapsulePage(data=versions, has_more=False)

    @router.get("/capsules/{capsule_id}/graph")
    def get_graph(
        capsule_id: CapsuleId,
        author: Writer,
        subject: Subject = None,
        limit: Annotated[int, Query(ge=1, le=2000, description="The most capsules, sessions and actions, each.")] = 500,
    ) -> Graph:
        """Show all that was derived from a capsule, directly or indirectly.

        Needs the role `use` or `curate`. The graph holds capsules, the sessions that have read them, and the actions
        that were planned on them. A curator who names no subject sees every subject's. Those that are `affected` are
        what the receipt of a correction would list now. For a document, that is the most that it could list, since
        passages that do not change are spared.
        """
        with store.engine.connect() as db:
            return graph.graph_of(db, author, capsule_id, subject, limit, time.time())

    @router.post("/capsules/{capsule_id}/correct")
    async def correct_capsule(capsule_id: CapsuleId, correction: Correction, author: Writer) -> Receipt:
        """Write the next version of a capsule.

        Needs the role `use` for a subject's capsule, and `curate` for a shared one. All that was derived from the old
        version goes stale, actions that wait on it are denied, and its KV is purged. The receipt lists the `stale`
        capsules and sessions, and under `claimed_actions` the calls that had already been sent. A field that you leave
        out stays as it was, except `entities` and a `valid_until` that has passed. Of two corrections that overlap, the
        second gets a 409.
        """
        seen = await asyncio.to_thread(store.get, author, capsule_id, correction.subject)
        if seen.kind == "document":
            return await memory.acknowledge(
                await memory.write(documents.correct_document, store, author, seen, correction)
            )
        return await memory.acknowledge(await memory.write(store.correct, author, seen, correction))

    @router.post("/capsules/{capsule_id}/expire")
    async def expire_capsule(capsule_id: CapsuleId, author: Writer, request: Withdrawal | None = None) -> Receipt:
        """Take a capsule out of use now, and keep its text.

        Needs the role `use` for a subject's capsule, and `curate` for a shared one. All that was derived from it goes
        stale, as after a correction.
        """
        return await memory.acknowledge(await memory.write(store.expire, author, capsule_id, request or Withdrawal()))

    @router.post("/capsules/{capsule_id}/distrust")
    async def distrust_capsule(capsule_id: CapsuleId, author: Writer, request: Withdrawal | None = None) -> Receipt:
        """Label a capsule as untrusted.

        Needs the role `use` for a subject's capsule, and `curate` for a shared one. The same words become an untrusted
        version, and so do a document's passages. All that was derived from it goes stale.
        """
        return await memory.acknowledge(await memory.write(store.distrust, author, capsule_id, request or Withdrawal()))

    @router.post("/capsules/{capsule_id}/share")
    async def share_capsule(capsule_id: CapsuleId, author: Curator) -> Capsule:
        """Let every subject recall a workflow's finding or report that is `unshared`.

        Needs the role `curate`.
        """
        return await memory.write(store.share, author, capsule_id)

    @router.post("/documents")
    async def add_document(new: NewDocument, author: Writer) -> Receipt:
        """Add a document, which is cut into passages.

        Needs the role `use` for a subject's document, and `curate` for a shared one. A document is known by its name
        and subject. Sending it again corrects the passages that have changed, and leaves the others and their KV alone.
        It may have 10,000 passages.
        """
        return await memory.acknowledge(await memory.write(documents.add_document, store, author, new))

    @router.get("/archive")
    def export_capsules(
        author: Curator,
        after: Annotated[int, Query(ge=0, lt=2**31, description="For the next page, the `after` of this one.")] = 0,
    ) -> archive.ArchivePage:
        """Export every subject's capsules, with their history, a page at a time.

        Needs the role `curate`. `memplane memory export` calls it.
        """
        return archive.export_page(store.engine, author.tenant, after)

    @router.post("/archive")
    async def import_capsules(batch: Import, author: Curator) -> Imported:
        """Import capsules from an export, all or none.

        Needs the role `curate`. Sources must come before what depends on them. A capsule that is here already is passed
        over. `memplane memory import` calls it.
        """
        return await memory.write(archive.import_records, store, author, batch.capsules)

    @router.post("/erasures")
    async def erase(request: ErasureRequest, author: Writer, idempotency_key: IdempotencyKey = None) -> Erasure:
        """Erase a subject, or some capsules and sessions, with all that was derived from them.

        Erasing a `subject` needs the role `use` or `curate`, and erasing `ids` needs `curate`. Every version goes, with
        its KV. Other sessions and workflows that read those capsules lose what a model wrote from them, and are listed
        as `redacted`. The `status` is `pending` until every disk has confirmed; the erasure goes on by itself.
        """
        record = await memory.write(erasure.erase, store, author, request, idempotency_key)
        if request.subject and not request.dry_run:
            await forget_requests(author.tenant, request.subject)
        return await memory.report(record, waits=True)

    @router.get("/erasures/{erasure_id}")
    async def get_erasure(erasure_id: Annotated[str, Path(description="The erasure's id.")], author: Writer) -> Erasure:
        """Show whether an erasure has completed.

        Needs the role `use` or `curate`. `pending_nodes` names the nodes whose disks have yet to confirm. Unlike the
        first answer, this one leaves out `derived`, and any id that could give a text away.
        """
        entry = await asyncio.to_thread(erasure.find_erasure, store.engine, author.tenant, erasure_id)
        return await memory.report(entry, waits=False)

    @router.post("/cluster/write-off")
    def write_off_node(lost: LostNode, request: Request) -> dict[str, str]:
        """Declare that the disks of a node that has left are destroyed, so that no erasure waits for them.

        Needs the role `admin`.
        """
        request.state.caller.require("admin")
        if not memory.log.write_off(lost.node):
            raise ApiError(404, "No node of that id has left with a disk. Take one from `pending_nodes`.", param="node")
        return {"status": "written_off"}

    return router
