"""`memplane memory add`, `list`, `search`, `correct` and `forget`."""

import os
import re
import sys
from itertools import islice
from pathlib import Path
from typing import Any, get_args

import typer

from memplane.cli.api import Api, route
from memplane.cli.memory_files import SUFFIXES, files_under, read_document
from memplane.cli.output import CommandError, print_table, printable, progress
from memplane.memory.capsule import ID_PATTERN, MAX_TEXT_CHARS, Kind
from memplane.memory.files import reading
from memplane.memory.passages import MAX_PASSAGES, split

SHOWN_CHARS = 300
_PATH = re.compile(r"^(\.{0,2}|~[a-z][\w-]*|~)/|^[A-Za-z]:\\|^[^:]*/$")
_ID = re.compile(ID_PATTERN)


def add(items: list[str], subject: str | None, is_trusted: bool) -> None:
    api = Api.from_environment()
    fields = {"subject": subject, "trust": "trusted" if is_trusted else "untrusted"}
    notes, paths = _sort_out(items)
    documents = _read_all(paths)  # First, so that a bad one changes nothing.
    if not notes and not documents:
        raise CommandError("No file could be read. Give text, Markdown, PDF, DOCX, HTML, reST, CSV or source files.")
    for text in notes:
        print(api.call("/v1/capsules", fields | {"text": text})["id"], flush=True)
    for number, (path, text) in enumerate(documents.items(), 1):
        progress(printable(f"Adding {number} of {len(documents)}: {path}"))
        receipt = api.call("/v1/documents", fields | {"name": _name_of(path), "text": text})
        counts = ", ".join(f"{count} {what}" for what, count in receipt["passages"].items())
        print(printable(f"{receipt['id']} {path}: passages {counts}. {_consequences(receipt)}").rstrip(), flush=True)


def list_capsules(subject: str | None, kinds: list[str], limit: int) -> None:
    kinds = kinds or [kind for kind in get_args(Kind) if kind not in ("passage", "transcript")]
    found = list(islice(Api.from_environment().listed("capsules", subject=subject, kind=kinds), limit + 1))
    if not found:
        return progress("There is no such capsule. Add some with `memplane memory add`, or give --subject.")
    columns = ("id", "version", "kind", "status", "trust")
    rows = [(*map(each.get, columns), each["subject"] or "", _shortened(each["text"])) for each in found[:limit]]
    print_table((*map(str.title, columns), "Subject", "Text or path"), rows, whole=("Id",))
    if len(found) > limit:
        progress(f"These are the newest {limit}. For more, raise --limit.")


def search(query: str, subject: str | None, limit: int) -> None:
    found = Api.from_environment().call("/v1/capsules/search", {"query": query, "subject": subject, "limit": limit})
    if not found["data"]:
        return progress("No valid capsule bears on that. Try other words, or give --subject.")
    rows = [
        (
            each["id"],
            each["version"],
            f"{each['relevance']:.2f}",
            each["trust"],
            each["provenance"].get("source", ""),
            _shortened(each["text"]),
        )
        for each in found["data"]
    ]
    print_table(("Id", "Version", "Relevance", "Trust", "Source", "Text"), rows, whole=("Id",))
    for each in found["data"]:
        if each["copies"]:
            print(f"{each['id']} is stored again as {' '.join(each['copies'])}")


def correct(capsule_id: str, text: str, subject: str | None, if_version: int | None) -> None:
    body = {"text": text, "subject": subject, "if_version": if_version}
    receipt = Api.from_environment().call(route("capsules", capsule_id, "correct"), body)
    print(f"{receipt['id']} is at version {receipt['version']}. {_consequences(receipt)}".rstrip())


def forget(items: list[str], subject: str | None, *, dry_run: bool, is_confirmed: bool) -> None:
    if not items and subject is None:
        raise CommandError("Give paths, the ids of capsules or sessions, or --subject to erase all of one subject.")
    api = Api.from_environment()
    request: dict[str, Any] = {"ids": _ids_of(api, items, subject)} if items else {"subject": subject}
    if dry_run or not is_confirmed:
        plan = api.call("/v1/erasures", request | {"dry_run": True})
        if dry_run:
            return _show_plan(plan)
        if plan["derived"] or plan["redacted"]:
            _show_plan(plan)
            if not sys.stdin.isatty():
                raise CommandError("Nothing was erased, since it reaches beyond what you named. To go on, add --yes.")
            if not typer.confirm("That is more than you named. Erase it all?"):
                raise CommandError("Nothing was erased.")
    erasure = api.call("/v1/erasures", request)
    print(f"Erasure {erasure['id']} is {erasure['status']}. Erased: {', '.join(erasure['erased']) or 'nothing'}.")
    if erasure["redacted"]:
        print(f"Lost the replies that were built on those: {', '.join(erasure['redacted'])}.")
    print(f"Retained: {', '.join(erasure['retained'])}.")
    if erasure["status"] != "completed":
        waiting = f"the nodes {', '.join(nodes)}" if (nodes := erasure["pending_nodes"]) else "the database's file"
        raise CommandError(f"It still waits for {waiting}, and goes on by itself. See /v1/erasures/{erasure['id']}.")


def _show_plan(plan: dict[str, Any]) -> None:
    derived = set(plan["derived"])
    print(f"It would erase: {', '.join(each for each in plan['erased'] if each not in derived) or 'nothing'}.")
    if derived:
        print(f"It would also erase what came from those: {', '.join(plan['derived'])}.")
    if plan["redacted"]:
        print(f"These would lose the replies that were built on them: {', '.join(plan['redacted'])}.")


def _ids_of(api: Api, items: list[str], subject: str | None) -> list[str]:
    """A path stands for the document that was added from it, or for those from under it. The file may be gone."""
    paths = [item for item in items if not _ID.fullmatch(item) or Path(item).suffix or os.path.lexists(item)]
    listed = api.listed("capsules", subject=subject, kind="document") if paths else ()
    documents = {each["text"]: each["id"] for each in listed if each["subject"] == subject}
    ids = []
    for item in items:
        name = _name_of(Path(os.path.realpath(item)))
        found = {
            text: each
            for text, each in documents.items()
            if item and item in paths and (text in (item, name) or text.startswith(name.rstrip("/") + "/"))
        }
        if _ID.fullmatch(item) and found and item not in documents and not Path(item).suffix:
            raise CommandError(
                f"'{item}' could be an id or a path. Write ./{item}, or give the id from another folder."
            )
        if not found and (subject is not None or not _ID.fullmatch(item)):
            raise CommandError(
                printable(f"No document was added from {name}. See `memplane memory list`, and check --subject.")
                + (" Give an id without it." if _ID.fullmatch(item) else "")
            )
        for text, document_id in found.items():
            progress(printable(f"{document_id} is {text}"))
        ids += list(found.values()) or [item]
    return list(dict.fromkeys(ids))


def _name_of(path: Path) -> str:
    return os.fsencode(path).decode(errors="backslashreplace")


def _read_all(paths: dict[Path, bool]) -> dict[Path, str]:
    documents = {}
    for number, (path, is_required) in enumerate(paths.items(), 1):
        if len(paths) > 1:
            progress(printable(f"Checking {number} of {len(paths)}: {path}"))
        try:
            text = read_document(path)
            if len(split(text)) > MAX_PASSAGES:
                raise CommandError(printable(f"{path} has more than {MAX_PASSAGES:,} passages. Split it."))
            documents[path] = text
        except CommandError as error:
            if is_required:
                raise
            progress(f"Left out: {error}")
    return documents


def _sort_out(items: list[str]) -> tuple[list[str], dict[Path, bool]]:
    """The notes, and the files, each with whether it must be readable.

    Words that name no file are a note. A single word, or what looks like a file's name, is taken for a typo.
    """
    notes = []
    paths: dict[Path, bool] = {}
    for item in items:
        if os.path.isdir(item):  # noqa: PTH112 - Path's raises for a long note.
            known, left_out = files_under(Path(item).resolve(), reading.SUFFIXES)
            for path, reason in left_out.items():
                progress(printable(f"Left out: {path} {reason}"))
            if not known:
                raise CommandError(f"{item} holds no file of a known kind. Give another folder, or name a text file.")
            for path in known:  # Source trees are full of empty and generated files.
                paths.setdefault(path.resolve(), path.suffix.lower() in SUFFIXES)
        elif os.path.isfile(item):  # noqa: PTH113
            paths[Path(item).resolve()] = True
        elif not _looks_like_path(item):
            if len(item) > MAX_TEXT_CHARS:
                raise CommandError(f"A note holds at most {MAX_TEXT_CHARS:,} characters. Save it as a file.")
            notes.append(item)
        else:
            raise CommandError(
                f"There is no file or folder '{printable(item)}'. For a note, quote a sentence with a full stop."
            )
    return notes, paths


def _looks_like_path(item: str) -> bool:
    words = item.lower().split()
    if len(words) < 2:
        has_suffix = item.lower().endswith(reading.SUFFIXES + reading.DOCUMENT_SUFFIXES)
        return item.isascii() or has_suffix or bool(_PATH.search(item))
    if words[-1].endswith((".", "!", "?")) or "://" in item:
        return False
    if _PATH.search(item) or words[-1].endswith(reading.DOCUMENT_SUFFIXES):
        return True
    folder = item.rpartition("/")[0]
    is_short = len(words) <= 3 and words[-1].endswith(reading.SUFFIXES)
    return bool(folder) and (is_short or os.path.isdir(folder))  # noqa: PTH112


def _consequences(receipt: dict[str, Any]) -> str:
    parts = {
        "Stale": ", ".join(receipt["stale"]),
        "Chunks purged": receipt["chunks_purged"],
        "Nodes yet to purge": ", ".join(receipt["pending_nodes"]),
        "Already sent on the old version": ", ".join(receipt["claimed_actions"]),
    }
    return " ".join(f"{name}: {value}." for name, value in parts.items() if value)


def _shortened(text: str) -> str:
    return text if len(text) <= SHOWN_CHARS else text[:SHOWN_CHARS] + "..."
