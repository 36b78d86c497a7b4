"""`memplane audit`."""

import sys
from collections.abc import Iterator
from pathlib import Path

from pydantic import ValidationError

from memplane.agents.audit import BrokenChain, Entry, EntryPage, verify
from memplane.cli.api import Api
from memplane.cli.output import CommandError, progress

MAX_LINE_CHARS = 8 << 20


def export_log() -> None:
    for entry in _fetched(Api.from_environment()):
        sys.stdout.buffer.write(f"{entry.model_dump_json()}\n".encode())


def verify_log(path: Path | None, known_hash: str | None) -> None:
    hashes = [known_hash.strip().lower()] if known_hash else []
    if path:
        entries = _saved(path)
    else:
        api = Api.from_environment()
        hashes.append(api.call("/v1/audit?limit=1")["head"]["hash"])
        entries = _fetched(api)
    try:
        head, num_erased = verify(entries, hashes)
    except BrokenChain as error:
        raise CommandError(
            f"The audit log is broken: {error}. Compare it with a backup or an earlier export."
        ) from None
    if path and not head.number:
        raise CommandError(f"{path} holds no entry. Give a file that `memplane audit export` wrote.")
    print(f"The chain of {head.number} entries is sound; {num_erased} payloads are erased. Head: {head.hash or 'none'}")


def _fetched(api: Api) -> Iterator[Entry]:
    after = 0
    has_more = True
    num_withheld = 0
    while has_more:
        page = EntryPage.model_validate(api.call(f"/v1/audit?after={after}"))
        yield from page.data
        after = page.data[-1].number if page.data else after
        has_more = page.has_more
        num_withheld += page.num_withheld
    if num_withheld:
        progress(f"{num_withheld} payloads are subjects', and count as erased. A key needs 'curate' or 'approve'.")


def _saved(path: Path) -> Iterator[Entry]:
    number = 0
    try:
        with path.open(encoding="utf-8-sig") as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARS), ""), 1):  # noqa: B007
                if line.strip():
                    yield Entry.model_validate_json(line)
    except OSError as error:
        raise CommandError(f"{path} cannot be read: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise CommandError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except ValidationError:
        raise CommandError(
            f"{path}, line {number}, is not an audit entry of version 1. Export the log again."
        ) from None
