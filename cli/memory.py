"""`memplane memory add`, `search`, `correct` and `forget`."""

import os
import re
import sys
from pathlib import Path
from typing import Any
from urllib.parse import quote

import typer

from memplane.cli.api import Api
from memplane.cli.memory_files import SUFFIXES, files_under, read_document
from memplane.cli.output import CommandError, print_table, printable, progress
from memplane.memory.capsule import MAX_TEXT_CHARS
from memplane.memory.passages import MAX_PASSAGES, split

SHOWN_CHARS = 300
_PATH = re.compile(r"^(\.{0,2}/|~)|^[^:]*/$|\.(te?xt|md|markdown|pdf|docx?|odt|rtf|csv|xlsx?|pptx?)$", re.IGNORECASE)


def add(items: list[str], subject: str | None, is_trusted: bool) -> None:
    api, fields = Api.from_environment(), {"subject": subject, "trust": "trusted" if is_trusted else "untrusted"}
    notes, paths = _sort_out(items)
    for number, path in enumerate(paths, 1):  # All of them first, so that a bad one changes nothing.
        if len(paths) > 1:
            progress(printable(f"Checking {number} of {len(paths)}: {path}"))
        if (count := len(split(read_document(path)))) > MAX_PASSAGES:
            raise CommandError(f"{path} has {count} passages, and the most is {MAX_PASSAGES}. Split it.")
    for text in notes:
        print(api.call("/v1/capsules", fields | {"text": text})["id"], flush=True)
    for number, path in enumerate(paths, 1):
        progress(printable(f"Adding {number} of {len(paths)}: {path}"))
        name = os.fsencode(path).decode(errors="backslashreplace")
        receipt = api.call("/v1/documents", fields | {"name": name, "text": read_document(path)})
        counts = ", ".join(f"{count} {what}" for what, count in receipt["passages"].items())
        print(printable(f"{receipt['id']} {path}: passages {counts}. {_consequences(receipt)}").rstrip(), flush=True)


def search(query: str, subject: str | None, limit: int) -> None:
    found = Api.from_environment().call("/v1/capsules/search", {"query": query, "subject": subject, "limit": limit})
    if not found["data"]:
        return progress("There is no valid capsule. Add some with `memplane memory add`, or give --subject.")
    rows = [
        (each["id"], each["version"], f"{each['relevance']:.2f}", each["trust"], _shortened(each["text"]))
        for each in found["data"]
    ]
    print_table(("Id", "Version", "Relevance", "Trust", "Text"), rows, whole=("Id",))


def correct(capsule_id: str, text: str, subject: str | None, if_version: int | None) -> None:
    body = {"text": text, "subject": subject, "if_version": if_version}
    receipt = Api.from_environment().call(f"/v1/capsules/{quote(os.fsencode(capsule_id), safe='')}/correct", body)
    print(f"{receipt['id']} is at version {receipt['version']}. {_consequences(receipt)}".rstrip())


def forget(ids: list[str], subject: str | None, *, dry_run: bool, is_confirmed: bool) -> None:
    if bool(ids) == (subject is not None):
        raise CommandError("Give either the ids of capsules or sessions, or --subject to erase all of one subject.")
    api, request = Api.from_environment(), {"ids": ids or None, "subject": subject}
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


def _sort_out(items: list[str]) -> tuple[list[str], list[Path]]:
    """Words that name no file are a note. A single word, or what looks like a file's name, is taken for a typo."""
    notes, paths = [], []
    for item in items:
        if os.path.isdir(item):  # noqa: PTH112 - Path's raises for a long note.
            known, num_others = files_under(Path(item).resolve())
            if not known:
                raise CommandError(f"{item} holds no file that ends in {', '.join(SUFFIXES)}. Give another folder.")
            if num_others:
                progress(printable(f"Leaving out {num_others} file(s) in {item} that are not text, Markdown or PDF."))
            paths += [path.resolve() for path in known]
        elif os.path.isfile(item):  # noqa: PTH113
            paths.append(Path(item).resolve())
        elif not _PATH.search(item) and (len(item.split()) > 1 or not item.isascii()):
            if len(item) > MAX_TEXT_CHARS:
                raise CommandError(f"A note holds at most {MAX_TEXT_CHARS:,} characters. Save it as a file.")
            notes.append(item)
        else:
            raise CommandError(
                f"There is no file or folder '{printable(item)}'. For a note, give several words in quotes."
            )
    return notes, list(dict.fromkeys(paths))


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
