"""`memplane memory export` and `import`: a Parquet file with a row for each version of each capsule."""

import graphlib
import heapq
import json
import tempfile
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import ValidationError

from memplane.cli.api import Api
from memplane.cli.output import CommandError, printable, progress
from memplane.memory.archive_format import MAX_CAPSULES_AT_ONCE, Record
from memplane.storage.records import digest_of

VERSION = 1
MAX_ROWS = 2_000_000
MAX_BYTES = 2 << 30
BATCH_CHARS = 4 << 20
_VERSION_KEY = b"memplane.capsules.version"
_TIMES = ("valid_from", "valid_until", "created_at", "updated_at")
SCHEMA = pa.schema(
    [
        ("id", pa.string()),
        ("version", pa.int32()),
        *((name, pa.string()) for name in ("kind", "subject", "text", "status", "trust")),
        *((name, pa.float64()) for name in _TIMES),
        ("depends_on", pa.list_(pa.string())),
        ("based_on", pa.list_(pa.struct([("id", pa.string()), ("version", pa.int32())]))),
        ("position", pa.int32()),
        ("entities", pa.list_(pa.string())),
        ("provenance", pa.map_(pa.string(), pa.string())),
    ],
    metadata={_VERSION_KEY: str(VERSION)},
)


def export_capsules(path: Path) -> None:
    api = Api.from_environment()
    count = 0
    page: dict[str, Any] = {"after": 0, "has_more": True}
    try:
        with tempfile.TemporaryDirectory(prefix=".memplane-", dir=path.parent) as folder:  # An old export stays whole.
            draft = Path(folder, "export")
            draft.touch(mode=0o600)
            with pq.ParquetWriter(draft, SCHEMA) as writer:
                while page["has_more"]:
                    if versions := (page := api.call(f"/v1/archive?after={page['after']}"))["data"]:
                        writer.write_table(pa.Table.from_pylist(versions, SCHEMA))
                        progress(f"Exported {(count := count + len({each['id'] for each in versions}))} capsules")
            draft.replace(path)
    except OSError as error:
        raise CommandError(f"{path} cannot be written: {error.strerror}. Give a file in a writable folder.") from None
    print(printable(f"{path} holds {count} capsules."))


def import_capsules(path: Path) -> None:
    api = Api.from_environment()
    capsules = _in_order(path, _read(path))
    totals = {"added": 0, "present": 0}
    for outside in {source for versions in capsules.values() for source in versions[-1].source_ids} - capsules.keys():
        api.call(f"/v1/capsules/{outside}")
    for batch in _batches(capsules):
        counts = api.call("/v1/archive", {"capsules": batch})
        totals = {name: total + counts[name] for name, total in totals.items()}
        progress(f"Imported {sum(totals.values())} of {len(capsules)} capsules")
    print(f"Added {totals['added']} capsules; {totals['present']} were there already.")


def _read(path: Path) -> Iterator[Record]:
    try:
        file = pq.ParquetFile(path)
        if (version := (file.schema_arrow.metadata or {}).get(_VERSION_KEY, b"1")) != str(VERSION).encode():
            raise CommandError(
                f"{path} has the format {printable(version.decode(errors='replace'))}. Upgrade memplane."
            )
        num_bytes = sum(file.metadata.row_group(index).total_byte_size for index in range(file.num_row_groups))
        if file.metadata.num_rows > MAX_ROWS or num_bytes > MAX_BYTES:
            raise CommandError(f"{path} has more than {MAX_ROWS:,} rows or {MAX_BYTES >> 30} GiB. Split it.")
        names = [name.strip().lower() for name in file.schema_arrow.names]
        if len(set(names)) < len(names):
            raise CommandError(f"{path} has two columns of one name. Remove one.")
        rows = (
            row
            for batch in file.iter_batches(256)
            for row in batch.rename_columns(names).to_pylist(maps_as_pydicts="strict")
        )
        for number, row in enumerate(rows, 1):
            if given := {name: value for name, value in row.items() if value is not None and not name.startswith("__")}:
                yield _record(path, number, given)
    except (OSError, KeyError, pa.ArrowException) as error:
        raise CommandError(f"{path} cannot be read as Parquet: {printable(error)}. Give an export's file.") from None


def _record(path: Path, number: int, given: dict[str, Any]) -> Record:
    for name in _TIMES:
        if isinstance(moment := given.get(name), datetime):
            given[name] = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    # From its content, so that importing the file again adds nothing.
    given.setdefault("id", f"cap_{digest_of([str(given.get(name, '')) for name in ('subject', 'text')])[:24]}")
    try:
        return Record.model_validate(given)
    except ValidationError as error:
        problem = error.errors()[0]
        where = ", ".join([f"row {number}", *map(str, problem["loc"][:1])])
        raise CommandError(printable(f"{path}, {where}: {problem['msg']}. Correct it; nothing was imported.")) from None


def _in_order(path: Path, records: Iterator[Record]) -> dict[str, list[Record]]:
    """Sources first, and otherwise as in the file. Each capsule's versions, oldest first."""
    by_id: dict[str, dict[int, Record]] = {}
    for record in records:
        if by_id.setdefault(record.id, {}).setdefault(record.version, record) != record:
            raise CommandError(
                f"{path} has two different rows for version {record.version} of '{record.id}'. Remove one."
            )
    capsules = {name: [versions[number] for number in sorted(versions)] for name, versions in by_id.items()}
    rank = {name: index for index, name in enumerate(capsules)}
    sorter = graphlib.TopologicalSorter({name: rank.keys() & each[-1].source_ids for name, each in capsules.items()})
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        raise CommandError(f"{path} has a cycle of dependencies: {', '.join(error.args[1][:10])}. Break it.") from None
    ready: list[tuple[int, str]] = []
    ordered = {}
    while sorter.is_active():
        for name in sorter.get_ready():
            heapq.heappush(ready, (rank[name], name))
        _, name = heapq.heappop(ready)
        ordered[name] = capsules[name]
        sorter.done(name)
    return ordered


def _batches(capsules: dict[str, list[Record]]) -> Iterator[list[dict[str, Any]]]:
    batch: list[dict[str, Any]] = []
    count = size = 0
    for versions in capsules.values():
        batch += (dumped := [record.model_dump() for record in versions])
        count = count + 1
        size = size + len(json.dumps(dumped))
        if count == MAX_CAPSULES_AT_ONCE or size > BATCH_CHARS:
            yield batch
            batch = []
            count = 0
            size = 0
    if batch:
        yield batch
