"""Lists of capsules and sessions, and the graph of what was derived from a capsule."""

import random
import time
from typing import get_args

import pytest
import sqlalchemy as sql
from notes import CURATOR, Notes

from memplane.memory import graph, listing
from memplane.memory.access import Viewer
from memplane.memory.capsule import Author, Listing, Status, Withdrawal
from memplane.memory.sessions.conversation import Conversation, Message, opening
from memplane.memory.sessions.store import SessionStore
from memplane.storage.capsule_tables import capsules
from memplane.wire.errors import ApiError

APP = Author("acme", "app", may_curate=False)
GLOBEX = Author("globex", "ops")


def listed(notes, author=CURATOR, now_s=None, **filters):
    """Through pages of two."""
    found = []
    with notes.store.engine.connect() as db:
        while True:
            wanted = Listing(limit=2, after=found[-1].id if found else None, **filters)
            page = listing.page(db, author, wanted, now_s or time.time())
            found += page.data
            if not page.has_more:
                return found


def ids(found):
    return [each.id for each in found]


def graph_of(notes, capsule_id, author=CURATOR, subject=None, limit=500):
    with notes.store.engine.connect() as db:
        return graph.graph_of(db, author, capsule_id, subject, limit, time.time())


def affected(found):
    return sorted(node.id for node in (*found.capsules, *found.sessions) if node.affected)


def read_in_session(notes, capsule_id, subject="", expires_at=None):
    sessions = SessionStore(notes.store.engine)
    new = Conversation("acme", "small", subject, capsules={capsule_id: notes.get(capsule_id).version})
    new.expires_at = expires_at
    stored = sessions.take(Viewer("acme"), sessions.create(new, None, ""))
    conversation = stored.conversation
    conversation.note_reads(opening(conversation, sessions.recollect(conversation)), 0)
    conversation.messages.append(Message({"role": "assistant", "content": "Hello"}, (), "model"))
    sessions.save(stored)
    return conversation.id


def test_each_status_lists_exactly_the_capsules_that_show_it(notes):
    now_s = time.time()
    source = notes.add("source")
    notes.add("stale", source, subject="ann")
    notes.add("stale, and then past its window", source, valid_until=now_s + 100)
    notes.correct(source, "corrected")
    notes.store.expire(CURATOR, notes.add("expired"), Withdrawal())
    notes.add("rests on one whose window closes", notes.add("closes, and is not swept", valid_until=now_s + 100))
    notes.add("upcoming", valid_from=now_s + 1000, subject="bob")
    unshared = notes.add("unshared")
    with notes.store.engine.begin() as db:
        db.execute(capsules.update().filter_by(id=unshared).values(is_unshared=True))
    notes.add("another tenant's", author=GLOBEX, valid_until=now_s + 100)

    for moment_s in (now_s + 50, now_s + 200):
        everything = listed(notes, now_s=moment_s, all_subjects=True)
        assert len(everything) == 8 and {each.status for each in everything} == set(get_args(Status))
        for status in get_args(Status):
            wanted = [each for each in everything if each.status == status]
            assert listed(notes, now_s=moment_s, all_subjects=True, status=status) == wanted
            anns = [each for each in wanted if each.subject != "bob" and status != "unshared"]
            assert listed(notes, APP, moment_s, subject="ann", status=status) == anns


def test_only_a_curator_lists_every_subject_and_a_cursor_gives_no_other_subject_away(notes):
    shared = notes.add("shared")
    anns = notes.add("Ann's", subject="ann")
    assert ids(listed(notes)) == [shared] and ids(listed(notes, all_subjects=True)) == [anns, shared]
    with pytest.raises(ApiError, match="role 'curate'"):
        listed(notes, APP, all_subjects=True)
    with notes.store.engine.connect() as db, pytest.raises(ApiError, match="no capsule"):
        listing.page(db, APP, Listing(subject="bob", after=anns), 0)


def test_a_page_costs_the_same_however_many_capsules_lie_before_it(tmp_path):
    notes = Notes(tmp_path / "db")
    source = notes.add("source")
    old = notes.add("old", source)
    notes.correct(source, "corrected")

    def cost(**filters):
        """In hundreds of SQLite's own instructions."""
        ticks = []
        with notes.store.engine.connect() as db:
            db.connection.set_progress_handler(lambda: ticks.append(1), 100)
            page = listing.page(db, CURATOR, Listing(limit=1, **filters), time.time())
            db.connection.set_progress_handler(None, 0)
        return len(ticks), ids(page.data)

    with notes.store.engine.begin() as db:
        row = db.execute(capsules.select().filter_by(id=source)).one()._asdict()
        db.execute(sql.insert(capsules), [row | {"number": 10 + each, "id": f"c{each}"} for each in range(3000)])
    for filters in ({}, {"all_subjects": True}, {"subject": "ann"}):
        for status, expected in ((None, ["c2999"]), ("valid", ["c2999"]), ("stale", [old]), ("expired", [])):
            ticks, found = cost(status=status, **filters)
            assert ticks < 20 and found == expected, (status, filters)
    notes.store.engine.dispose()


def test_sessions_are_listed_by_model(notes):
    sessions = SessionStore(notes.store.engine)
    made = [sessions.create(Conversation("acme", model), None, "") for model in ("small", "large", "small")]
    first = sessions.page(Viewer("acme"), None, 1, "small")
    second = sessions.page(Viewer("acme"), made[2], 1, "small")
    assert [(ids(page.data), page.has_more) for page in (first, second)] == [([made[2]], True), ([made[0]], False)]


def test_a_graph_shows_a_curator_every_subject_and_a_subject_only_its_own(notes):
    policy = notes.add("policy")
    anns = notes.add("Ann's", policy, subject="ann")
    indirect = notes.add("from Ann's", anns)
    bobs = notes.add("Bob's", policy, subject="bob")
    chat = read_in_session(notes, indirect, "ann")
    notes.add("another tenant's", notes.add("theirs", id=policy, author=GLOBEX), author=GLOBEX)

    whole = graph_of(notes, policy)
    edges = [(node.id, node.depth, node.sources) for node in whole.capsules]
    assert edges == [(policy, 0, []), (anns, 1, [policy]), (bobs, 1, [policy]), (indirect, 2, [anns])]
    assert [(node.id, node.subject, node.sources) for node in whole.sessions] == [(chat, "ann", [indirect])]
    assert affected(graph_of(notes, policy, APP, "bob")) == [bobs]
    assert affected(graph_of(notes, policy, APP)) == []
    with pytest.raises(ApiError, match="no capsule"):
        graph_of(notes, anns, APP, "bob")
    cut = [graph_of(notes, policy, limit=limit) for limit in (1, 2, 3)]
    assert [(len(each.capsules), each.has_more) for each in cut] == [(2, True), (3, True), (4, False)]

    assert sorted(notes.correct(policy, "new").stale) == affected(whole)
    after = graph_of(notes, policy)
    assert [node.status for node in after.capsules] == ["valid", "stale", "stale", "stale"]
    assert ids(after.sessions) == [chat] and affected(after) == []


def test_a_graph_names_stored_responses_that_have_no_subject_only_to_a_curator(notes):
    policy = notes.add("policy")
    session = read_in_session(notes, policy)
    chain = read_in_session(notes, policy, expires_at=time.time() + 3600)
    anns_chain = read_in_session(notes, policy, "ann", expires_at=time.time() + 3600)
    assert ids(graph_of(notes, policy, APP).sessions) == [session]
    assert set(ids(graph_of(notes, policy, APP, "ann").sessions)) == {session, anns_chain}
    assert set(ids(graph_of(notes, policy).sessions)) == {session, chain, anns_chain}


def test_a_graph_of_many_sessions_says_that_it_is_cut(notes):
    policy = notes.add("policy")
    for _ in range(3):
        read_in_session(notes, policy)
    found = [graph_of(notes, policy, limit=limit) for limit in (2, 3)]
    assert [(len(each.sessions), each.has_more) for each in found] == [(2, True), (3, False)]


@pytest.mark.parametrize("seed", range(3))
def test_a_graph_foretells_the_receipt_of_any_correction(notes, seed):
    rng = random.Random(seed)
    document = notes.document("# One\n\n" + "first " * 80 + "\n\n# Two\n\n" + "second " * 80).id
    passages = ids(notes.passages(document))
    assert len(passages) > 1
    notes.add("From the whole document.", document)
    num_stale = 0
    for step in range(6):
        for _ in range(4):
            valid = ids(reversed(listed(notes, subject="ann", status="valid")))
            made = notes.add(f"note {step}", *rng.sample(valid, 2), subject=rng.choice([None, "ann"]))
        read_in_session(notes, rng.choice([made, *valid]), "ann")
        target = passages[step] if step < 2 else rng.choice([each for each in valid if each != document])
        foretold = affected(graph_of(notes, target))
        assert sorted(notes.correct(target, f"corrected {step}").stale) == foretold
        num_stale += len(foretold)
    assert num_stale
