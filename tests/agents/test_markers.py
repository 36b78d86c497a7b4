"""Any history of two tenants and their subjects, on a real database and a real MCP server.

Each text has a marker of its own. The model is a script that repeats every marker that it is shown.
"""

import itertools
import json
import random
import re
import time
from typing import NamedTuple

import pytest
from notes import Notes, rows_of

from memplane.agents.workflow import Owner
from memplane.cluster.serving.memory.prompts import assemble
from memplane.memory import erasure, graph, listing, prompt
from memplane.memory.access import Viewer
from memplane.memory.capsule import Author, ErasureRequest, Listing
from memplane.memory.sessions.conversation import Conversation, Message, bodies_of, opening
from memplane.memory.sessions.store import SessionStore

pytestmark = pytest.mark.anyio
TENANTS, SUBJECTS, NUM_STEPS = ("acme", "globex"), ("", "ann", "bob"), 60
MARKER = re.compile(r"marker\d+x")


class Who(NamedTuple):
    tenant: str
    subject: str


def markers_in(value):
    return set(MARKER.findall(str(value)))


class World:
    def __init__(self, shop, seed):
        self.shop, self.rng, self.notes = shop, random.Random(seed), Notes(shop.config().database_target)
        self.sessions, self._numbers = SessionStore(self.notes.store.engine), itertools.count()
        self.owners, self.erased, self.failures = {}, set(), []
        self.things = {}  # By id: whose it is, and the markers that go with it.
        self.sources = {}  # Of each note.
        self.who = Who("", "")

    def mark(self, who):
        self.owners[marker := f"marker{next(self._numbers)}x"] = who
        return marker

    def show(self, value):
        """To `self.who`. Returns the markers, as text."""
        found = markers_in(value)
        mine = (self.who, self.who._replace(subject=""))
        self.failures += [(each, self.who) for each in found if self.owners[each] not in mine or each in self.erased]
        return " ".join(sorted(found))

    def pick(self, kind):
        found = [name for name, (who, _) in self.things.items() if who == self.who and name.startswith(kind)]
        return self.rng.choice(found) if found else None

    async def model(self, tenant, body):
        answer = {"read": [], "report": self.show(body["messages"])}
        return {"choices": [{"message": {"content": json.dumps(answer)}}]}

    async def recall(self, tenant, subject, query, limit):
        return self.notes.search(query, subject, tenant, limit)

    async def add_note(self):
        seen = (self.notes.store.get(self.curator, each, None) for each in await self.recall(*self.who, "a", 3))
        sources = [row for row in seen if row.kind == "note" and self.rng.random() < 0.4]
        text = f"{(marker := self.mark(self.who))} {self.show([row.text for row in sources])}"
        note = self.notes.add(text, *(row.id for row in sources), author=self.curator, subject=self.who.subject or None)
        self.things[note], self.sources[note] = (self.who, {marker}), {row.id for row in sources}

    async def correct(self):
        if (note := self.pick("cap")) and not self.sources[note]:
            self.things[note][1].add(marker := self.mark(self.who))
            self.notes.correct(note, marker, self.curator)

    async def take_turn(self):
        if not (name := self.pick("ses")) or self.rng.random() < 0.3:
            name = self.sessions.create(Conversation(self.who.tenant, "m", self.who.subject), None, "")
            self.things[name] = self.who, set()
        self.things[name][1].add(marker := self.mark(self.who))
        chat = (stored := self.sessions.take(self.viewer, name)).conversation
        recalled = assemble(self.notes.store.engine, *self.who, [], await self.recall(*self.who, marker, 3), 3)
        chat.messages.append(
            Message({"role": "user", "content": marker}, [ref.id for ref in prompt.public_refs(recalled)])
        )
        top, slots = opening(chat, memory := self.sessions.recollect(chat)), chat.slots(memory)
        chat.note_reads([*top, *(entry for slot in slots for entry in slot.entries)], len(chat.messages))
        chat.messages.append(
            Message({"role": "assistant", "content": self.show(bodies_of(top, None, slots))}, (), "model")
        )
        self.sessions.save(stored)

    async def run_workflow(self):
        marker = self.mark(self.who)
        workflow = await self.shop.run(task=marker, tenant=self.who.tenant, subject=self.who.subject or None)
        assert workflow.status == "succeeded", workflow.error
        self.things[workflow.id] = self.who, {marker}
        self.notes.store.embed_due()

    async def erase_by_id(self):
        if name := self.pick(self.rng.choice(["cap", "cap", "ses"])):
            self.erase(ErasureRequest(ids=[name]), {name})

    async def erase_subject(self):
        if self.who.subject:
            own = {name for name, (who, _) in self.things.items() if who == self.who}
            self.erase(ErasureRequest(subject=self.who.subject), own)

    def erase(self, request, doomed):
        for note, sources in self.sources.items():  # Oldest first.
            if note in self.things and sources & doomed:
                doomed.add(note)
        plan = erasure.erase(self.notes.store, self.curator, request.model_copy(update={"dry_run": True}))
        done = erasure.erase(self.notes.store, self.curator, request)
        assert (plan.erased, plan.redacted) == (done.erased, done.redacted)
        erasure.compact(self.notes.store.engine)
        self.erased.update(*(self.things.pop(name)[1] for name in doomed))

    @property
    def curator(self):
        return Author(self.who.tenant)

    @property
    def viewer(self):
        return Viewer(self.who.tenant, self.who.subject or None, oversees=False)

    def read_everything(self):
        viewer, reader = self.viewer, self.shop.service.reader
        with self.notes.store.engine.connect() as db:
            author = Author(viewer.tenant, None, False)
            page = listing.page(db, author, Listing(subject=viewer.subject, limit=100), time.time())
            self.show(page)
            for capsule in page.data:
                self.show(graph.graph_of(db, author, capsule.id, viewer.subject, 100, time.time()))
        self.show(
            [self.sessions.read(viewer, each.id).conversation for each in self.sessions.page(viewer, None, 100).data]
        )
        for workflow in reader.page(viewer, 100, None).data:
            self.show([workflow, reader.events(Owner(viewer.tenant, workflow.id), 0)])
        self.show(reader.audit(viewer, 1000, 0))


@pytest.mark.parametrize("seed", range(3))
async def test_no_marker_reaches_another_outlasts_its_erasure_or_is_lost(either_database, shop, monkeypatch, seed):
    world = World(shop, seed)
    monkeypatch.setattr("memplane.agents.standalone._no_recall", world.recall)
    await shop.start(world.model, template={"recall": {"limit": 3}})
    steps = {world.add_note: 6, world.take_turn: 5, world.run_workflow: 2, world.correct: 3}
    steps |= {world.erase_by_id: 4, world.erase_subject: 1}
    for step in world.rng.choices(list(steps), list(steps.values()), k=NUM_STEPS):
        world.who = Who(world.rng.choices(TENANTS, [3, 1])[0], world.rng.choice(SUBJECTS))
        await step()
        world.who = Who(world.rng.choice(TENANTS), world.rng.choice(SUBJECTS))
        world.read_everything()
        assert world.failures == []
        assert markers_in(rows_of(shop.config().database_target)) == world.owners.keys() - world.erased
        files = (path.read_bytes().decode("latin-1") for path in shop.state.glob("*.db*"))
        assert not markers_in("".join(files)) & world.erased
    assert world.erased
    world.notes.store.engine.dispose()
