from contextlib import nullcontext

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pdfs import save_pdf
from programs import program

from memplane.cli import memory, memory_archive
from memplane.cli.api import Api
from memplane.cli.memory import forget
from memplane.cli.memory_files import read_document
from memplane.cli.output import CommandError


@pytest.fixture
def sent(monkeypatch):
    calls = []
    monkeypatch.setattr(Api, "call", lambda api, path, body=None: calls.append(body) or {"added": 0, "present": 0})
    return calls


@pytest.mark.parametrize(
    ("redacted", "options", "answer", "is_erased"),
    [
        ([], {}, None, True),
        ([], {"dry_run": True}, None, False),
        (["ses_1"], {}, None, False),
        (["ses_1"], {}, False, False),
        (["ses_1"], {}, True, True),
        (["ses_1"], {"is_confirmed": True}, None, True),
    ],
)
def test_forget_asks_when_it_reaches_beyond_what_was_named(monkeypatch, capsys, redacted, options, answer, is_erased):
    bodies, reply = [], {"id": "e", "status": "completed", "erased": ["a"], "derived": [], "retained": []}
    monkeypatch.setattr(Api, "call", lambda api, path, body: bodies.append(body) or reply | {"redacted": redacted})
    monkeypatch.setattr("sys.stdin.isatty", lambda: answer is not None)
    monkeypatch.setattr("typer.confirm", lambda question: answer)
    with nullcontext() if is_erased or options else pytest.raises(CommandError, match="Nothing was erased"):
        forget(["a"], None, **{"dry_run": False, "is_confirmed": False} | options)
    assert any(not body.get("dry_run") for body in bodies) == is_erased
    assert ("ses_1" in capsys.readouterr().out) == bool(redacted)


def test_a_pdf_and_a_file_with_a_bom_are_read(tmp_path):
    assert read_document(save_pdf(tmp_path / "a.PDF", "Refunds take nine days.")).strip() == "Refunds take nine days."
    (tmp_path / "b.md").write_bytes("\ufeffCafé".encode())
    assert read_document(tmp_path / "b.md") == "Café"


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("empty.txt", b" \r\n", "is empty"),
        ("empty.pdf", b"", "is empty"),
        ("wide.txt", "hello".encode("utf-16"), "not UTF-8"),
        ("long.md", b"word " * 400_001, "more than 2,000,000 characters"),
        ("many.md", b"word\n\n" * 10_001, "more than 10,000 passages"),
        ("broken.pdf", b"%PDF-1.4 and no more", "not a readable PDF"),
        ("scan.pdf", None, "may be a scan"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_one_bad_file_in_a_folder_is_named_and_nothing_is_sent(tmp_path, sent, name, content, cause):
    (tmp_path / "a.txt").write_text("Fine.")
    save_pdf(tmp_path / name) if content is None else (tmp_path / name).write_bytes(content)
    with pytest.raises(CommandError, match=f"{name} .*{cause}"):
        memory.add([str(tmp_path)], None, False)
    assert sent == []


def test_every_file_of_a_folder_is_read_or_named(tmp_path, monkeypatch, capsys):
    program("pandoc")
    files = {"a.html": "<p>Hi <b>there</b></p>", "b.csv": "a,b\n1,2", "c.py": "x = 1"}
    others = {"__init__.py": "", "d.docx": "damaged", "e.png": "?", ".env": "KEY=1", "node_modules": None}
    for name, text in (files | others).items():
        (tmp_path / name).mkdir() if text is None else (tmp_path / name).write_text(text)
    bodies = []
    receipt = dict.fromkeys(["id", "stale", "chunks_purged", "pending_nodes", "claimed_actions"], "") | {"passages": {}}
    monkeypatch.setattr(Api, "call", lambda api, path, body: bodies.append(body) or receipt)
    memory.add([str(tmp_path)], None, False)
    assert [body["name"] for body in bodies] == [str(tmp_path / name) for name in files]
    assert bodies[0]["text"] == "Hi there"
    named = {line.split()[2] for line in capsys.readouterr().err.splitlines() if line.startswith("Left out: ")}
    assert named == {str(tmp_path / name) for name in others}


@pytest.mark.parametrize(
    ("items", "subject", "expected"),
    [
        (["notes/a.pdf", "cap_1"], None, ["doc_a", "cap_1"]),
        (["./notes"], None, ["doc_a", "doc_b"]),
        (["notes/a.pdf"], "ann", ["doc_ann"]),
        (["notes/c.pdf"], None, "No document was added from"),
        (["cap_1"], "ann", "Give an id without it"),
        (["notes"], None, "could be an id or a path"),
        ([""], None, "No document"),
    ],
)
def test_forget_takes_paths_whose_files_may_be_gone(tmp_path, monkeypatch, items, subject, expected):
    stored = [
        ("a", "notes/a.pdf", None),
        ("b", "notes/b.md", None),
        ("ann", "notes/a.pdf", "ann"),
        ("x", "notes2/a", None),
    ]
    page = [{"id": f"doc_{id}", "text": str(tmp_path / name), "subject": whose} for id, name, whose in stored]
    bodies = []
    reply = {"data": page, "has_more": False, "erased": [], "derived": [], "redacted": []}
    monkeypatch.setattr(Api, "call", lambda api, path, body=None: bodies.append(body) or reply)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes").mkdir()
    with pytest.raises(CommandError, match=expected) if isinstance(expected, str) else nullcontext():
        forget(items, subject, dry_run=True, is_confirmed=False)
        assert bodies[-1] == {"ids": expected, "dry_run": True}


@pytest.mark.parametrize(
    "typo",
    ["ntoes", "笔记.html", "my notes.md", "./my notes", "My Documents/handbook.html", "My Code/a.py", "~/my notes"],
)
def test_a_mistyped_file_does_not_become_a_note(sent, typo):
    with pytest.raises(CommandError, match="no file or folder"):
        memory.add([typo], None, False)


@pytest.mark.parametrize("note", ["~20 people attend", "We use Node.js", "/etc is managed.", "See http://a/b.html"])
def test_a_note_is_not_taken_for_a_file(monkeypatch, note):
    bodies = []
    monkeypatch.setattr(Api, "call", lambda api, path, body: bodies.append(body) or {"id": "a"})
    memory.add([note], None, False)
    assert [body["text"] for body in bodies] == [note]


def test_what_is_not_read_is_named(tmp_path, capsys):
    program("pandoc")
    (tmp_path / "a.rst").write_text("Hello.\n\n.. include:: b.rst\n\n.. [1] Aside.\n")
    read_document(tmp_path / "a.rst")
    warnings = capsys.readouterr().err
    assert "without the included b.rst" in warnings and "without the uncited note [1]" in warnings


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({"id": ["a", "b"], "text": ["x", "y"], "depends_on": [["b"], ["a"]]}, "cycle"),
        ({"id": ["a", "a"], "text": ["x", "y"]}, "two different rows"),
        ({"text": ["x", " "]}, "row 2, text"),
        ({"text": ["x"], "subjekt": ["ann"]}, "row 1, subjekt"),
    ],
)
def test_a_bad_table_imports_nothing(tmp_path, sent, columns, cause):
    pq.write_table(pa.table(columns), tmp_path / "a")
    with pytest.raises(CommandError, match=cause):
        memory_archive.import_capsules(tmp_path / "a")
    assert sent == []


def test_a_table_of_ones_own_is_sent_with_sources_first_and_a_newer_format_is_refused(tmp_path, sent):
    table = pa.table({"ID": ["b", None, "a"], "Text ": ["y", None, "x"], "depends_on": [["a"], None, None]})
    pq.write_table(table, tmp_path / "a")
    memory_archive.import_capsules(tmp_path / "a")
    assert [(each["id"], each["trust"]) for each in sent[0]["capsules"]] == [("a", "untrusted"), ("b", "untrusted")]
    pq.write_table(table.replace_schema_metadata({"memplane.capsules.version": "2"}), tmp_path / "a")
    with pytest.raises(CommandError, match="Upgrade"):
        memory_archive.import_capsules(tmp_path / "a")
