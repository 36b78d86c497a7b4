import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from notes import CURATOR, Notes, files_with

from memplane.memory import archive, listing, purge_log, rows, summaries
from memplane.memory.archive_format import Record
from memplane.memory.capsule import Author, Correction, Listing, NewCapsule, Ref, Withdrawal
from memplane.memory.prompt import Entry
from memplane.memory.purge_log import Mark, Place, PurgeLog
from memplane.memory.store import Summary
from memplane.storage.migrations.versions import v5_safe_defaults
from memplane.wire.errors import ApiError

APP = Author("acme", "app", may_curate=False)
MARKER = "zanzibar9041"


def refused(status, words):
    return pytest.raises(ApiError, match=words, check=lambda refusal: refusal.status == status)


def entries(notes, *ids):
    return [Entry.of(notes.store.get(CURATOR, each, None)) for each in ids]


def summarise(notes, *sources, read=None):
    summary = Summary("gist", "m", read or entries(notes, *sources))
    return notes.store.add(CURATOR, NewCapsule(depends_on=list(sources)), None, summary).id


def exported(notes):
    page = archive.export_page(notes.store.engine, "acme", 0)
    return [each.model_dump() for each in page.data]


def test_a_correction_makes_stale_all_that_was_derived_and_nothing_else(notes):
    fact, other = notes.add("the code is red"), notes.add("the door is shut")
    child = notes.add("code red, door shut", fact, other)
    grandchild, sibling = notes.add("red in short", child), notes.add("door in short", other)
    assert grandchild in notes.search("red")

    receipt = notes.correct(fact, "the code is blue")

    assert (receipt.version, receipt.stale) == (2, [child, grandchild])
    assert notes.statuses(fact, child, grandchild, sibling) == ["valid", "stale", "stale", "valid"]
    assert set(notes.search("red")) == {fact, other, sibling} and notes.search("blue")[0] == fact
    with refused(409, "is stale"):
        notes.add("more", child)
    with refused(409, "at version 2, not 1"):
        notes.add("more", Ref(id=fact, version=1))
    assert notes.correct(child, "code blue").stale == [] and notes.statuses(child, grandchild) == ["valid", "stale"]


def test_bad_requests_change_nothing(notes):
    fact = notes.add("one", id="fact")
    child = notes.add("two", fact)
    before = exported(notes)
    for status, words, attempt in [
        (400, "cycle", lambda: notes.correct(fact, "x", depends_on=[child])),
        (400, "cycle", lambda: notes.correct(fact, "x", depends_on=[fact])),
        (400, "cycle", lambda: notes.add("x", "loop", id="loop")),
        (404, "no capsule 'gone'", lambda: notes.add("x", "gone")),
        (404, "no capsule 'gone'", lambda: notes.erase(ids=[fact, "gone"])),
        (404, "no capsule", lambda: notes.add("x", fact, author=Author("globex"))),
        (409, "is taken", lambda: notes.add("x", id="fact")),
        (409, "not 7", lambda: notes.correct(fact, "x", if_version=7)),
        (400, "not after", lambda: notes.correct(fact, "x", valid_from=20, valid_until=10)),
        (403, "curate", lambda: notes.add("x", author=APP)),
        (403, "curate", lambda: notes.correct(fact, "x", author=APP)),
        (403, "curate", lambda: notes.add("x", author=APP, subject="ann", trust="trusted")),
    ]:
        with refused(status, words):
            attempt()
    assert exported(notes) == before


def test_of_corrections_at_once_one_wins(notes):
    seen = notes.store.get(CURATOR, fact := notes.add("zero"), None)
    with ThreadPoolExecutor(4) as threads:
        tries = [threads.submit(notes.store.correct, CURATOR, seen, Correction(text=f"try {n}")) for n in range(4)]
    assert sorted(getattr(each.exception(), "status", 200) for each in tries) == [200, 409, 409, 409]
    assert notes.get(fact).version == 2


def test_an_idempotency_key_makes_one_capsule(notes):
    assert len({notes.store.add(CURATOR, NewCapsule(text="a"), "key").id for _ in range(2)}) == 1
    with refused(409, "another body"):
        notes.store.add(CURATOR, NewCapsule(text="b"), "key")


def test_a_subject_sees_its_own_and_the_shared(notes):
    shared, ann, bob = notes.add("tea 1"), notes.add("tea", subject="ann"), notes.add("tea", subject="bob", author=APP)
    assert [set(notes.search("tea", each)) for each in ("", "ann")] == [{shared}, {shared, ann}]
    assert notes.search("tea", "ann", tenant="globex") == []
    assert notes.get(notes.add("derived", shared, ann)).subject == "ann"
    with refused(400, "different subjects"):
        notes.add("mixed", ann, bob)
    with refused(404, "no capsule"):
        notes.add("mixed", bob, subject="ann")
    with refused(404, "no capsule"):
        notes.store.get(APP, bob, None)
    with notes.store.engine.connect() as db:
        first = listing.page(db, APP, Listing(subject="bob", limit=1), 0)
        second = listing.page(db, APP, Listing(subject="bob", limit=1, after=bob), 0)
        trusted = listing.page(db, APP, Listing(subject="bob", kind=["note"], trust="trusted"), 0)
        assert [each.id for each in trusted.data] == [shared]
        assert listing.page(db, APP, Listing(subject="bob", kind=["document"]), 0).data == []
    assert [(each.data[0].id, each.has_more) for each in (first, second)] == [(bob, True), (shared, False)]


def test_trust_follows_derivation_and_a_rebuild_keeps_it(notes):
    fact = notes.add("a fact")
    inner = summarise(notes, fact)
    outer = summarise(notes, inner)
    assert notes.get(outer).trust == "trusted"
    assert notes.get(notes.add("mine", subject="ann", author=APP)).trust == "untrusted"

    assert notes.store.distrust(CURATOR, fact, Withdrawal()).receipt.stale == [inner, outer]

    assert notes.get(notes.add("laundered", fact, trust="trusted")).trust == "untrusted"
    rebuild = summaries.take_rebuild(notes.store)
    assert rebuild.summary.id == inner and summaries.take_rebuild(notes.store) is None
    summaries.finish_rebuild(notes.store, rebuild, Summary("new gist", "m", entries(notes, fact)))
    assert (notes.get(inner).status, notes.get(inner).version, notes.get(inner).trust) == ("valid", 2, "untrusted")
    assert notes.store.embed_due() and notes.search("a fact")[0] == fact and not notes.store.embed_due()


def test_a_summary_of_a_version_that_was_corrected_meanwhile_is_refused(notes):
    summary = summarise(notes, fact := notes.add("one"))
    notes.correct(fact, "two")
    rebuild, read = summaries.take_rebuild(notes.store), entries(notes, fact)
    notes.correct(fact, "three")
    with refused(409, "version 3"):
        summaries.finish_rebuild(notes.store, rebuild, Summary("two", "m", read))
    assert notes.statuses(summary) == ["stale"]


def test_a_summary_of_an_erased_capsule_is_refused_though_its_id_is_in_use_again(notes):
    read = entries(notes, notes.add(MARKER, id="address"))
    notes.erase(ids=["address"])
    with refused(409, "erased"):
        summarise(notes, notes.add("another", id="address"), read=read)


def test_a_summary_with_no_valid_source_is_rebuilt_once_one_returns(notes):
    summary = summarise(notes, note := notes.add("derived", fact := notes.add("one")))
    notes.correct(fact, "two")
    assert summaries.take_rebuild(notes.store) is None
    notes.correct(note, "derived again")
    assert summaries.take_rebuild(notes.store).summary.id == summary


def rebuilt(notes):
    """The sources that the next rebuild reads."""
    if rebuild := summaries.take_rebuild(notes.store):
        ids = [row.id for row in rebuild.sources]
        summaries.finish_rebuild(notes.store, rebuild, Summary("new gist", "m", entries(notes, *ids)))
        return set(ids)
    return None


def test_a_summary_waits_for_a_stale_source_and_takes_back_one_that_had_expired(notes):
    fact, other = notes.add("one"), notes.add("other")
    summary = summarise(notes, note := notes.add("derived", fact), other)
    notes.correct(fact, "two")
    assert (rebuilt(notes), notes.statuses(summary)) == (None, ["stale"])
    notes.correct(note, "derived again")
    assert rebuilt(notes) == {note, other}
    notes.store.expire(CURATOR, other, Withdrawal())
    assert (rebuilt(notes), notes.statuses(summary)) == ({note}, ["valid"])
    notes.correct(other, "back again")
    assert rebuilt(notes) == {note, other}


def test_a_corrected_passage_stays_so_through_a_new_label_and_distrust_reaches_every_passage(notes):
    document = notes.document(text := "Nine days.\n\nFree returns.").id
    notes.correct(notes.passages(document)[0].id, "Two days.")
    notes.document(text, trust="trusted")
    assert [(row.text, row.trust) for row in notes.passages(document)] == [
        ("Two days.", "trusted"),
        ("Free returns.", "trusted"),
    ]
    notes.store.distrust(CURATOR, last := notes.passages(document)[1].id, Withdrawal())
    assert notes.get(notes.add("All of it.", document)).trust == "untrusted"
    notes.store.distrust(CURATOR, document, Withdrawal())
    assert [(row.text, row.trust) for row in notes.passages(document)] == [
        ("Two days.", "untrusted"),
        ("Free returns.", "untrusted"),
    ]
    notes.document("Nine days.")
    with refused(409, "no longer has"):
        notes.correct(last, "Back again.")


def test_a_correction_neither_opens_a_window_early_nor_puts_a_subjects_words_in_a_shared_capsule(notes):
    notes.correct(later := notes.add("one", valid_from=time.time() + 100), "two")
    assert notes.statuses(later) == ["upcoming"]
    with refused(400, "shared"):
        notes.correct(later, "Bob's address", subject="bob")
    with refused(400, "memplane's own"):
        notes.add("squatter", id="seal_0123")


def test_a_window_closes_for_what_was_derived_too_before_any_sweep(notes, monkeypatch):
    now_s = time.time()
    offer, later = notes.add("offer now", valid_until=now_s + 100), notes.add("offer later", valid_from=now_s + 100)
    child = notes.add("offer in short", offer)
    assert set(notes.search("offer")) == {offer, child} and notes.statuses(later) == ["upcoming"]
    monkeypatch.setattr(time, "time", lambda: now_s + 101)
    assert notes.search("offer") == [later] and notes.statuses(offer, child) == ["expired", "stale"]
    assert notes.store.expire_due() and not notes.store.expire_due()
    assert notes.correct(offer, "offer again").version == 2 and notes.statuses(offer, child) == ["valid", "stale"]
    assert notes.store.expire(CURATOR, later, Withdrawal()).receipt.version == 1 and notes.search("offer") == [offer]


def test_a_purge_has_the_keys_of_what_went_stale_and_a_late_prompt_is_told(notes):
    fact, other = notes.add("fact"), notes.add("other")
    found = [notes.store.get(CURATOR, each, None) for each in (fact, notes.add("child", fact), other)]
    marks = [Mark(rows.ref_of(row), row.tag, [bytes([n]) * 16], Place("", [], 0)) for n, row in enumerate(found)]
    assert purge_log.record(notes.store.engine, "acme", marks)
    log = PurgeLog(notes.store.engine)
    log.note_disks("away", ["disk-a"], 0)
    log.note_departures(["away"])

    notes.correct(fact, "new")

    ((purge, tags),) = log.page(0)
    assert sorted(purge.keys) == [marks[0].keys[0], marks[1].keys[0]] and set(tags) == {found[0].tag, found[1].tag}
    assert not purge_log.record(notes.store.engine, "acme", marks[1:])
    assert log.nodes_behind(1) == {"away"}
    notes.erase(ids=[notes.add("written after it left")])
    assert log.nodes_behind(2) == set()
    log.note_disks("back", ["disk-a"], 2)
    assert log.nodes_behind(1) == set()


def test_the_log_drops_old_purges_but_none_that_a_disk_is_awaited_for(notes, monkeypatch):
    log, now_s = PurgeLog(notes.store.engine), time.time()
    for note in [notes.add("a") for _ in range(3)]:
        notes.erase(ids=[note])
    log.note_disks("here", ["disk-a"], 3)
    log.note_disks("away", ["disk-b"], 1)
    log.note_departures(["away"])
    assert log.trim(3) == 0
    monkeypatch.setattr(time, "time", lambda: now_s + purge_log.KEPT_S + 60)
    assert log.trim(3) == 1 and log.nodes_behind(3) == {"away"}
    log.note_departures([], are_disks_lost=True)
    assert log.nodes_behind(3) == set() and log.trim(2) == 2
    assert [(purge.number, purge.clean_disks) for purge, _ in log.page(0)] == [(2, ["disk-a"]), (3, None)]


def test_adding_a_document_again_corrects_only_what_changed(notes):
    document = notes.document("# Fees\n\nA is 1.\n# B\nB is 2.\n# C\nC is 3.\n# D\nD is 4.").id
    a, b, c, d = (row.id for row in notes.passages(document))
    on_a, on_b, on_all = notes.add("of A", a), notes.add("of B", b), notes.add("of all", document)
    notes.correct(d, "D is 40.")

    receipt = notes.document("New.\r\n\r\n# Fees\r\n\r\nA is 1.  \r\n\r\n# B\r\nB is 20.\r\n# E\r\nD is 4.\r\n")

    assert dict(receipt.passages) == {"added": 1, "corrected": 1, "removed": 1, "unchanged": 2}
    found = [(row.text, row.version) for row in notes.passages(document)]
    assert found == [("New.", 1), ("# Fees\nA is 1.", 1), ("# B\nB is 20.", 2), ("D is 40.", 2)]
    assert notes.statuses(on_a, on_b, on_all, c) == ["valid", "stale", "stale", "stale"]
    assert notes.document("New.\n\n# Fees\n\nA is 1.\n# B\nB is 20.\n# E\nD is 4.").version == receipt.version
    assert set(notes.store.expire(CURATOR, document, Withdrawal()).receipt.stale) >= {a, b, d, on_a}
    assert notes.document("# Fees\n\nA is 1.").passages.corrected == 1 and notes.statuses(document, a) == ["valid"] * 2


def test_a_new_heading_reaches_its_passages_and_a_paragraph_that_was_corrected_before_joins_no_other(notes):
    document = notes.document("A is 1.\n\nB is 2.\n\nC is 3.").id
    notes.correct(notes.passages(document)[1].id, "B is 20.")
    notes.document("# Fees\n\nA is 1.\n\nB is 2.\n\nC is 3.")
    assert notes.document("# Prices\n\nA is 1.\n\nB is 2.\n\nC is 3.").passages.corrected == 2
    found = notes.passages(document)
    assert [row.text for row in found] == ["# Prices\nA is 1.", "B is 20.", "# Prices\nC is 3."]
    assert {row.provenance["source"] for row in found} == {"a.md"}


def test_erasure_takes_every_version_and_what_was_derived_from_any(notes, tmp_path):
    secret, clean = notes.add(f"the key is {MARKER}"), notes.add("nothing to hide")
    for number in range(300):  # So that pages split.
        notes.add(f"filler {number} " * 20)
    quote = notes.add(f"they said {MARKER} " * 400, secret)
    once = notes.add(f"once {MARKER}", quote)
    notes.correct(once, "now clean", depends_on=[clean])
    notes.correct(secret, "the key is changed")
    document = notes.document(f"Public.\n\nPrivate {MARKER}.").id
    public, private = (row.id for row in notes.passages(document))
    digest = notes.add(f"the document says {MARKER}", document)
    assert notes.search(MARKER)

    assert set(notes.erase(ids=[secret, private])) == {secret, quote, private, digest}

    assert MARKER not in str(exported(notes)) and files_with(tmp_path, MARKER) == []
    assert notes.statuses(once, clean, public, document) == ["valid"] * 4
    assert not {secret, private} & set(notes.search(f"key {MARKER}", limit=100))


def test_what_quotes_an_unshared_finding_is_unshared_too_after_an_import_and_after_the_migration(notes):
    records = [
        Record(id="found", text="Carol's account", kind="finding", provenance={"workflow": "wf_1"}),
        Record(id="report", text="It is Carol's", kind="summary", subject="bob", depends_on=["found"]),
        Record(id="gist", text="Carol's", subject="bob", depends_on=["report"]),
        Record(id="own", text="Bob's account", kind="finding", subject="bob", depends_on=["found"]),
    ]
    archive.import_records(notes.store, CURATOR, records)
    expected, ids = ["unshared"] * 3 + ["valid"], [record.id for record in records]
    assert notes.statuses(*ids) == expected
    with notes.store.engine.begin() as db:
        db.exec_driver_sql("UPDATE capsules SET is_unshared = false")
        v5_safe_defaults._hold_back_findings(db)
    assert notes.statuses(*ids) == expected and notes.search("Carol's", "bob") == ["own"]
    with refused(409, "unshared"):
        notes.correct("found", "An account")
    assert notes.store.share(CURATOR, "report").subject == "bob"


def test_an_export_imports_whole_and_still_cascades(notes, tmp_path):
    fact = notes.add("one", subject="ann", source="a call", valid_until=4e9)
    notes.add("stale", fact)
    notes.correct(fact, "two")
    child = notes.add("fresh", fact)
    notes.document("A.\n\nB.")
    notes.document("A.\n\nC.")
    records, copy = [Record(**each) for each in exported(notes)], Notes(tmp_path / "copy")

    assert dict(archive.import_records(copy.store, CURATOR, records)) == {"added": 6, "present": 0}

    assert exported(copy) == exported(notes) and copy.search("fresh", "ann")[0] == child
    assert copy.correct(fact, "three").stale == [child] and copy.document("A.\n\nC.").passages.unchanged == 2
    assert archive.import_records(copy.store, CURATOR, records).added == 0
    with refused(409, "another capsule"):
        archive.import_records(copy.store, CURATOR, [Record(id="new", text="x"), Record(id=child, text="other")])
    with refused(400, "unknown"):
        archive.import_records(copy.store, CURATOR, [Record(id="new", text="x", depends_on=["gone"])])
    assert "new" not in [each["id"] for each in exported(copy)]


@pytest.fixture(scope="module")
def shared_notes(tmp_path_factory):
    return Notes(tmp_path_factory.mktemp("graphs") / "db"), itertools.count()


@settings(max_examples=40)
@given(
    st.lists(
        st.tuples(st.sampled_from(["add", "add", "correct", "expire"]), st.sets(st.integers(0, 9), max_size=3)),
        max_size=14,
    )
)
def test_in_any_history_a_capsule_is_valid_exactly_while_all_that_it_came_from_is_unchanged(shared_notes, steps):
    notes, subject = shared_notes[0], f"s{next(shared_notes[1])}"
    ancestors, valid = {}, []
    for step, picks in steps:
        chosen = sorted({valid[pick % len(valid)] for pick in picks}) if valid else []
        if step == "add":
            valid.append(new := notes.add(f"word {len(ancestors)}", *chosen, subject=subject))
            ancestors[new] = set(chosen).union(*(ancestors[each] for each in chosen))
        elif chosen:
            target = chosen[0]
            receipt = (
                notes.correct(target, f"word {target}")
                if step == "correct"
                else notes.store.expire(CURATOR, target, Withdrawal())[0]
            )
            assert set(receipt.stale) == {each for each in valid if target in ancestors[each]}
            valid = [each for each in valid if each not in receipt.stale and (each != target or step == "correct")]
    assert set(notes.search("word", subject, limit=20)) == set(valid)
