"""The shared tier's objects, in a bucket or a folder. Every call blocks, and may raise OSError.

identity-VERSION-HEX     empty; it tells this store from another at the same address, such as a missing mount
segments/NAME
catalogue                the segments' headers, so that a start need not read each
"""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pyarrow import fs

from memplane.kvpool.config import SharedConfig
from memplane.kvpool.shared.segment import HEADER_BYTES, VERSION, Segment, new_name, unpack, unseal
from memplane.kvpool.tiers.copies import Unreadable
from memplane.kvpool.tiers.slab import Buffer

SILENCE_S = 5.0
_IDENTITY = re.compile(r"identity-(\d+)-[0-9a-f]{24}")
_SEGMENT = re.compile(r"[0-9a-f]{24}")


class StoreError(OSError):
    """Its message is ours, and can be shown."""


class Listed(NamedTuple):
    num_bytes: int
    written_s: float


class SegmentStore:
    def __init__(self, config: SharedConfig) -> None:
        self._is_s3 = config.is_s3
        self._root = config.url.removeprefix("s3://")
        self._files: fs.FileSystem = _connect(config) if config.is_s3 else fs.LocalFileSystem()

    def identify(self) -> str:
        """A store that has no identity is given one."""
        found = self._files.get_file_info(fs.FileSelector(self._root, allow_not_found=True))
        matches = [match for info in found if (match := _IDENTITY.fullmatch(info.base_name))]
        if any(int(match[1]) > VERSION for match in matches):
            raise StoreError("a newer memplane wrote it. Upgrade, or give another prefix")
        if not self._is_s3:
            for folder in (Path(self._root), Path(self._root, "segments")):
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if matches:
            return min(match[0] for match in matches)
        identity = f"identity-{VERSION}-{new_name()}"
        self._put(identity, b"")
        return identity

    def check(self, identity: str) -> None:
        if not self._files.get_file_info(f"{self._root}/{identity}").is_file:
            raise StoreError("this node does not see what the upkeep does. Mount the same folder on every node")

    def list_segments(self) -> dict[str, Listed]:
        found = self._files.get_file_info(fs.FileSelector(f"{self._root}/segments", allow_not_found=True))
        ours = (info for info in found if info.is_file and _SEGMENT.fullmatch(info.base_name))
        return {info.base_name: Listed(info.size, info.mtime_ns / 1e9) for info in ours}

    def read_header(self, name: str) -> Segment | None:
        """None if it is gone, unfinished or damaged."""
        with suppress(FileNotFoundError, Unreadable):
            segment = unseal(self._get(f"segments/{name}", 0, HEADER_BYTES).tobytes(), Segment)
            return segment if segment.name == name else None
        return None

    def read(self, segment: Segment, first: int, end: int) -> Sequence[Buffer]:
        """Those of its chunks, as far as they are there and sound."""
        try:
            content = self._get(f"segments/{segment.name}", segment.offset(first), segment.offset(end))
        except FileNotFoundError:
            self._require_folder()
            return []
        return unpack(segment, first, content)

    def write(self, segment: Segment, content: Buffer) -> None:
        self._put(f"segments/{segment.name}", content.data)

    def delete(self, name: str) -> None:
        try:
            self._files.delete_file(f"{self._root}/segments/{name}")
        except FileNotFoundError:
            self._require_folder()

    def read_snapshot(self) -> bytes:
        with suppress(FileNotFoundError), self._files.open_input_file(f"{self._root}/catalogue") as file:
            return file.read()
        return b""

    def write_snapshot(self, content: bytes) -> None:
        self._put("catalogue", content)

    def _require_folder(self) -> None:
        """Where a mount is lost, every segment seems gone."""
        if not self._is_s3 and not Path(self._root, "segments").is_dir():
            raise StoreError("its folder has gone. Mount it again")

    def _get(self, path: str, start: int, end: int) -> Buffer:
        with self._files.open_input_file(f"{self._root}/{path}") as file:
            file.seek(min(start, file.size()))
            return np.frombuffer(file.read_buffer(end - start), np.uint8)

    def _put(self, path: str, content: bytes | memoryview) -> None:
        with self._files.open_output_stream(f"{self._root}/{path}", compression=None) as file:
            file.write(content)


def cause_of(error: Exception) -> str:
    """Without the server's own words, which may quote a credential."""
    if isinstance(error, StoreError):
        return str(error)
    if code := re.search(r"AWS Error ([A-Z_]+)( \(HTTP status \d+\))?", str(error)):
        return f"S3 answered {code[1]}{code[2] or ''}".replace("answered NETWORK_CONNECTION", "cannot be reached")
    return os.strerror(error.errno) if isinstance(error, OSError) and error.errno else type(error).__name__


def _connect(config: SharedConfig) -> fs.S3FileSystem:
    return fs.S3FileSystem(
        region=config.region,
        endpoint_override=config.endpoint,
        connect_timeout=SILENCE_S,
        request_timeout=SILENCE_S,
        retry_strategy=fs.AwsStandardS3RetryStrategy(max_attempts=2),
        background_writes=False,
        allow_delayed_open=True,
    )
