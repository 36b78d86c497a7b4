"""A disk's manifest: an Arrow IPC stream with a row for each chunk written or removed. A key's last row decides."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from memplane.kvpool.index.keys import KEY_BYTES, Key
from memplane.kvpool.tiers.copies import Lost

VERSION = 1
_VERSION_KEY = b"memplane.disk.version"
_SLACK_BYTES = 256 << 10
SCHEMA = pa.schema(
    [
        ("key", pa.binary(KEY_BYTES)),
        ("parent", pa.binary(KEY_BYTES)),
        ("tenant", pa.string()),
        ("file", pa.uint32()),
        ("offset", pa.uint32()),
        ("bytes", pa.uint32()),
        ("used_s", pa.float64()),
    ],
    metadata={_VERSION_KEY: str(VERSION)},
)


class DiskError(Exception):
    """A folder cannot be used as a tier. The message gives the cause and the fix."""


class Row(NamedTuple):
    """With only a key, it says that the chunk is gone."""

    key: Key
    parent: Key | None = None
    tenant: str = ""
    file: int = 0
    offset: int = 0
    num_bytes: int = 0
    used_s: float = 0.0


class Manifest:
    def __init__(self, folder: Path) -> None:
        self._path = folder / "manifest.arrows"
        self._draft = folder / "manifest.draft"
        self._sound_bytes = 0  # What follows these is the remains of an append that was cut short.
        self._compact_bytes = 0

    def check_version(self) -> None:
        """Raises DiskError."""
        with suppress(pa.ArrowException, OSError), self._path.open("rb") as file:
            version = (pa.ipc.open_stream(file.read(1 << 16)).schema.metadata or {}).get(_VERSION_KEY, b"")
            if version.isdigit() and int(version) > VERSION:
                raise DiskError(f"{self._path} was written by a newer memplane. Upgrade, or use another folder.")

    def read(self) -> pa.Table:
        """The chunks that are there, in the order of their writing. Whatever follows any damage is lost."""
        batches = []
        sound_bytes = 0
        with suppress(FileNotFoundError):
            stream = pa.BufferReader(self._path.read_bytes())
            with suppress(pa.ArrowException, OSError):
                reader = pa.ipc.open_stream(stream)
                for batch in reader if reader.schema.equals(SCHEMA, check_metadata=True) else ():
                    batch.validate(full=True)
                    batches.append(batch)
                    sound_bytes = stream.tell()
        log = pa.Table.from_batches(batches, SCHEMA).combine_chunks()
        numbered = pa.table({"key": log["key"], "row": np.arange(len(log))})
        last_rows = numbered.group_by("key", use_threads=False).aggregate([("row", "max")])["row_max"]
        latest = log.take(np.sort(last_rows.to_numpy()))
        table = latest.filter(pc.greater(latest["bytes"], 0))
        self._sound_bytes = sound_bytes
        self._compact_bytes = table.nbytes
        return table

    def append(self, rows: Sequence[Row], *, has_chunks: bool = False) -> None:
        """Durably. After an OSError the manifest is as it was; after Lost it is empty."""
        self._path.touch(mode=0o600)
        if self._path.stat().st_size < self._sound_bytes:
            if not has_chunks:  # The loss waits for a write, whose failure is heard.
                return
            self._sound_bytes = 0
            raise Lost(f"{self._path} has been cut or removed")
        content = SCHEMA.serialize().to_pybytes() if self._sound_bytes == 0 else b""
        content += pa.record_batch(list(zip(*rows, strict=True)), schema=SCHEMA).serialize().to_pybytes()
        with self._path.open("ab") as file:
            file.truncate(self._sound_bytes)
            file.write(content)
            file.flush()
            os.fdatasync(file)
        if self._sound_bytes == 0:
            sync_folder(self._path.parent)
        self._sound_bytes += len(content)

    def compact_if_long(self) -> None:
        if self._path.stat().st_size >= self._sound_bytes > 2 * self._compact_bytes + _SLACK_BYTES:
            table = self.read()
            try:
                self._draft.touch(mode=0o600)
                with self._draft.open("wb") as file:
                    file.write(SCHEMA.serialize())
                    for batch in table.to_batches():
                        file.write(batch.serialize())
                    file.flush()
                    os.fdatasync(file)
                    num_bytes = file.tell()
                self._draft.replace(self._path)
                self._sound_bytes = self._compact_bytes = num_bytes
                sync_folder(self._path.parent)
            except OSError:  # No room for a second copy. Try again after as much growth.
                self._draft.unlink(missing_ok=True)
                self._compact_bytes = self._sound_bytes // 2


def sync_folder(folder: Path) -> None:
    """Make the names of its files durable."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
