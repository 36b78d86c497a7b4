"""A disk's folder: files of up to a gibibyte, read and written with direct I/O.

chunks-0000.kv   | chunk | page: XXH3-128 of key and chunk | chunk | page | free | chunk | page | ...
"""

import ctypes
import errno
import fcntl
import mmap
import os
import re
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from memplane.kvpool.index.keys import Key, checksum
from memplane.kvpool.tiers.copies import Unreadable
from memplane.kvpool.tiers.manifest import DiskError, Manifest, sync_folder
from memplane.kvpool.tiers.slab import PAGE_BYTES, Buffer, whole_pages

FILE_BYTES = 1 << 30
_LIBC = ctypes.CDLL(None)
_PUNCH_HOLE = 0x1 | 0x2  # FALLOC_FL_KEEP_SIZE and FALLOC_FL_PUNCH_HOLE


class FolderInUse(DiskError):
    pass


def aligned_buffer(num_bytes: int) -> Buffer:
    return np.frombuffer(mmap.mmap(-1, num_bytes), np.uint8)


class DiskFiles:
    def __init__(self, folder: Path, capacity_bytes: int) -> None:
        """Lock the folder, or raise DiskError."""
        self.folder = folder
        room_bytes = capacity_bytes - capacity_bytes // 256 - (1 << 20)  # The rest is the manifest's.
        num_whole, rest = divmod(room_bytes // PAGE_BYTES * PAGE_BYTES, FILE_BYTES)
        self.file_bytes = [FILE_BYTES] * num_whole + [rest] * bool(rest)
        self._lock = -1
        self._named_durably: set[int] = set()
        Manifest(folder).check_version()
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lock = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self.is_direct = self._takes_direct_io()
        except OSError as error:
            self.close()
            if isinstance(error, BlockingIOError):
                raise FolderInUse(f"Another shard is using {folder}. Stop it, or give this one another.") from None
            raise DiskError(f"{folder} cannot hold KV ({error.strerror}). Give pool.disks a writable folder.") from None

    def path(self, file: int) -> Path:
        return self.folder / f"chunks-{file:04}.kv"

    def trim(self) -> list[int]:
        """Cut the files down to the capacity, which may have been larger before. Returns their sizes."""
        sizes = [0] * len(self.file_bytes)
        for path in self.folder.iterdir():
            if match := re.fullmatch(r"chunks-(\d+)\.kv", path.name):
                if (file := int(match[1])) >= len(sizes):
                    path.unlink()
                    continue
                if path.stat().st_size > self.file_bytes[file]:
                    os.truncate(path, self.file_bytes[file])
                sizes[file] = path.stat().st_size
        return sizes

    def read(self, key: Key, file: int, offset: int, into: Buffer) -> Buffer:
        page = _new_page()
        try:
            with self._opened(self.path(file), os.O_RDONLY) as descriptor:
                num_read = os.preadv(descriptor, [into.data, page.data], offset)
        except OSError as error:
            raise Unreadable(f"{self.path(file)}: {error.strerror}") from None
        if num_read != len(into) + PAGE_BYTES or page.tobytes() != checksum(key, into).ljust(PAGE_BYTES, b"\0"):
            raise Unreadable(f"{self.path(file)} fails its checksum at byte {offset}")
        return into

    def write(self, key: Key, file: int, offset: int, content: Buffer) -> None:
        page = _new_page()
        digest = checksum(key, content)
        page.data[: len(digest)] = digest
        with self._opened(self.path(file), os.O_WRONLY | os.O_CREAT) as descriptor:
            if os.pwritev(descriptor, [content.data, page.data], offset) != len(content) + PAGE_BYTES:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def give_back(self, file: int, offset: int, num_bytes: int) -> None:
        """Return a chunk's room to the file system, if that can take it."""
        with suppress(OSError), self._opened(self.path(file), os.O_WRONLY) as descriptor:
            _LIBC.fallocate(descriptor, _PUNCH_HOLE, ctypes.c_int64(offset), ctypes.c_int64(num_bytes + PAGE_BYTES))

    def wipe(self, extents: Iterable[tuple[int, int, int]]) -> None:
        """Durably. Each is a file, an offset and a size."""
        sizes = {
            file: self.path(file).stat().st_size for file in range(len(self.file_bytes)) if self.path(file).exists()
        }
        touched = set()
        for file, offset, num_bytes in extents:
            if (end := min(offset + num_bytes, whole_pages(sizes.get(file, 0)))) > offset:
                touched.add(file)
                with self._opened(self.path(file), os.O_WRONLY) as descriptor:
                    if _LIBC.fallocate(descriptor, _PUNCH_HOLE, ctypes.c_int64(offset), ctypes.c_int64(end - offset)):
                        zeros = aligned_buffer(1 << 20)  # Not every file system has holes.
                        while offset < end:
                            offset += os.pwrite(descriptor, zeros[: end - offset].data, offset)
        for file in touched:
            self.sync(file)

    def identity(self) -> str:
        """Tells this folder from all others, on whichever node it turns up."""
        path = min(self.folder.glob("identity-*"), default=self.folder / f"identity-{uuid.uuid4().hex}")
        with suppress(OSError):  # An empty file needs no block, so a full disk takes it too.
            path.touch(mode=0o600)
            sync_folder(self.folder)
        return path.name

    def sync(self, file: int) -> None:
        with self._opened(self.path(file), os.O_WRONLY) as descriptor:
            os.fdatasync(descriptor)
        if file not in self._named_durably:
            sync_folder(self.folder)
            self._named_durably.add(file)

    def close(self) -> None:
        if self._lock >= 0:
            os.close(self._lock)
            self._lock = -1

    @contextmanager
    def _opened(self, path: Path, flags: int) -> Iterator[int]:
        # For each call, so that a file that was removed is noticed and its space is really freed.
        descriptor = os.open(path, flags | (os.O_DIRECT if self.is_direct else 0), 0o600)
        try:
            yield descriptor
        finally:
            os.close(descriptor)

    def _takes_direct_io(self) -> bool:
        try:
            os.close(os.open(self.path(0), os.O_RDWR | os.O_CREAT | os.O_DIRECT, 0o600))
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOSPC):
                raise
            return error.errno != errno.EINVAL
        return True


def _new_page() -> Buffer:
    # Mapping a page for each chunk would interrupt every core of this process.
    room = np.zeros(2 * PAGE_BYTES, np.uint8)
    return room[-room.ctypes.data % PAGE_BYTES :][:PAGE_BYTES]
