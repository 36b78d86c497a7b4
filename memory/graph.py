"""Walks from a capsule to all that was derived from it. It follows `Revision.cascade`, and changes nothing."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import sqlalchemy as sql

from memplane.memory import rows
from memplane.memory.access import Viewer
from memplane.memory.capsule import Author
from memplane.memory.graph_schema import ActionNode, CapsuleNode, Graph, SessionNode
from memplane.storage import capsule_tables, session_tables
from memplane.storage.capsule_tables import capsules, links
from memplane.storage.database import Row
from memplane.storage.session_tables import sessions
from memplane.storage.workflow_tables import actions, workflows

PREVIEW_CHARS = 200
_HEADS = sql.select(
    *capsules.c["id", "version", "kind", "subject", "status", "trust", "based_on"],
    *capsules.c["valid_from", "valid_until", "expires_at", "is_unshared"],
    sql.func.substr(capsules.c.text, 1, PREVIEW_CHARS).label("preview"),
)


def graph_of(
    db: sql.Connection, author: Author, capsule_id: str, subject: str | None, limit: int, now_s: float
) -> Graph:
    """With at most `limit` derived capsules, as many sessions and as many actions."""
    walk = _Walk(db, Viewer(author.tenant, subject, author.may_curate), limit)
    walk.start(rows.managed(db, author, capsule_id, subject))
    nodes = [walk.capsule_node(row, now_s) for row in walk.found.values()]
    readers = walk.sessions()
    planned = walk.actions()
    return Graph(capsules=nodes, sessions=readers, actions=planned, has_more=walk.is_cut)


class _Walk:
    def __init__(self, db: sql.Connection, viewer: Viewer, limit: int) -> None:
        self.found: dict[str, Row] = {}
        self.is_cut = False
        self._db = db
        self._viewer = viewer
        self._limit = limit
        self._depths: dict[str, int] = {}
        self._drawn_as: dict[str, str] = {}
        """Each capsule of the graph stands for itself. A first that is a passage also stands for its document."""
        self._retired: set[tuple[str, int]] = set()
        """The versions that a correction would take out of use."""

    def start(self, root: Row) -> None:
        self._add(self._heads([root.id]), 0)
        self._retired.add((root.id, root.version))
        level = self._dependents([root.id])
        if root.kind == "passage":  # What was made from a whole document rests on each of its passages.
            (document,) = self._heads([root.based_on[0]["id"]])
            if document.status == "valid":
                self._drawn_as[document.id] = root.id
                self._retired.add((document.id, document.version))
                level += self._dependents([document.id], capsules.c.kind != "passage")
        depth = 1
        while level:
            added = self._add(self._heads(level), depth)
            level = [] if self.is_cut else self._dependents(added)
            depth += 1
        self._spread(root.id)

    def capsule_node(self, row: Row, now_s: float) -> CapsuleNode:
        depth = self._depths[row.id]
        own = {
            "subject": row.subject or None,
            "status": rows.status_of(row, now_s),
            "depth": depth,
            "sources": self._sources(row) if depth else [],
            "affected": depth > 0 and (row.id, row.version) in self._retired,
        }
        return CapsuleNode.model_validate(row._asdict() | own)

    def sessions(self) -> list[SessionNode]:
        reads = session_tables.reads
        joined = reads.join(sessions, (sessions.c.id == reads.c.session_id) & self._may_name_session())
        return [
            SessionNode(id=name, subject=found[0].subject or None, **self._edges(found))
            for name, found in self._readers(reads, joined, reads.c.session_id, sessions.c.subject).items()
        ]

    def actions(self) -> list[ActionNode]:
        reads = capsule_tables.reads
        joined = reads.join(actions, actions.c.id == reads.c.action_id)
        joined = joined.join(workflows, workflows.c.id == actions.c.workflow_id)
        columns = actions.c["workflow_id", "tool", "status", "claimed_at"]
        nodes = []
        for name, found in self._readers(reads, joined, reads.c.action_id, workflows.c.subject, *columns).items():
            first = found[0]
            edges = self._edges(found)
            edges["affected"] &= first.claimed_at is not None
            nodes.append(
                ActionNode(id=name, workflow_id=first.workflow_id, tool=first.tool, status=first.status, **edges)
            )
        return nodes

    def _add(self, level: Sequence[Row], depth: int) -> list[str]:
        room = self._limit + 1 - len(self.found)
        self.is_cut |= len(level) > room
        for row in level[:room]:
            self.found[row.id] = row
            self._depths[row.id] = depth
            self._drawn_as[row.id] = row.id
        return [row.id for row in level[:room]]

    def _heads(self, ids: Collection[str]) -> list[Row]:
        query = _HEADS.add_columns(capsules.c.number).filter_by(tenant=self._viewer.tenant)
        return sorted(self._db.execute(query.where(capsules.c.id.in_(set(ids)))), key=lambda row: row.number)

    def _dependents(self, ids: Collection[str], *conditions: sql.ColumnElement[bool]) -> list[str]:
        """Those that are new to the graph: at most one more than it has room for."""
        current = sql.exists().where(rows.IS_CURRENT, self._is_visible(capsules.c.subject), *conditions)
        if not self._viewer.oversees:
            current = current.where(~capsules.c.is_unshared)
        edges = sql.select(links.c.id).where(links.c.tenant == self._viewer.tenant, links.c.source_id.in_(ids), current)
        named = self._db.scalars(edges.distinct().limit(self._limit + 2))
        return [each for each in named if each not in self.found]

    def _sources(self, row: Row) -> list[str]:
        drawn = (self._drawn_as[source["id"]] for source in row.based_on if source["id"] in self._drawn_as)
        return list(dict.fromkeys(drawn))

    def _spread(self, root_id: str) -> None:
        """A correction stops at what is stale already."""
        children = defaultdict[str, list[Row]](list)
        for row in self.found.values():
            if row.status == "valid" and row.id != root_id:
                for source in self._sources(row):
                    children[source].append(row)
        waiting = [root_id]
        while waiting:
            for row in children.pop(waiting.pop(), []):
                self._retired.add((row.id, row.version))
                waiting.append(row.id)

    def _readers(
        self, reads: sql.Table, joined: sql.Join, reader: sql.Column[Any], subject: sql.Column[Any], *columns: Any
    ) -> dict[str, list[Row]]:
        """By reader, what it has read of the graph's capsules."""
        wanted = reads.c.tenant == self._viewer.tenant, reads.c.id.in_(self._drawn_as), self._is_visible(subject)
        names = self._db.scalars(
            sql.select(reader).select_from(joined).where(*wanted).distinct().limit(self._limit + 1)
        )
        found: dict[str, list[Row]] = {name: [] for name in sorted(names)}
        if len(found) > self._limit:
            self.is_cut = True
            found.popitem()
        query = sql.select(reader.label("reader"), subject, reads.c.id, reads.c.version, *columns).select_from(joined)
        # The sum keeps SQLite from probing its index with every pair of a reader and a capsule.
        for row in self._db.execute(query.where(*wanted, (reader + "").in_(found))):
            found[row.reader].append(row)
        return {name: its_reads for name, its_reads in found.items() if its_reads}

    def _edges(self, reads: Sequence[Row]) -> dict[str, Any]:
        return {
            "sources": sorted({self._drawn_as[read.id] for read in reads}),
            "affected": any((read.id, read.version) in self._retired for read in reads),
        }

    def _may_name_session(self) -> sql.ColumnElement[bool]:
        """A chain of stored responses is in no list. If it has no subject, its id is all that guards its messages."""
        return sql.true() if self._viewer.oversees else sessions.c.expires_at.is_(None) | (sessions.c.subject != "")

    def _is_visible(self, subject: sql.Column[Any]) -> sql.ColumnElement[bool]:
        subjects = self._viewer.subjects
        return sql.true() if subjects is None else sql.func.coalesce(subject, "").in_(subjects)
