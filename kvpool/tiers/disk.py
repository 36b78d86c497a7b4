"""A disk tier. It finds its chunks again from the manifest, without reading them."""

import ctypes
import gc
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from memplane.kvpool.config import DiskConfig
from memplane.kvpool.index.tree import Chunk
from memplane.kvpool.messages import DiskLocation
from memplane.kvpool.policy.base import LastUse, Policy
from memplane.kvpool.tiers.copies import Copy
from memplane.kvpool.tiers.disk_files import DiskFiles, aligned_buffer
from memplane.kvpool.tiers.disk_io import DiskIo
from memplane.kvpool.tiers.dram import Dram
from memplane.kvpool.tiers.manifest import DiskError, Manifest, Row
from memplane.kvpool.tiers.slab import PAGE_BYTES, Buffer
from memplane.kvpool.tiers.tier import REGION_STRIDE, Tier
from memplane.kvpool.tiers.write_budget import WriteBudget

_ROWS_AT_ONCE = 1 << 14
_PLACE_COLUMNS = ("file", "offset", "bytes")


class Disk(Tier):
    overhead_bytes = PAGE_BYTES

    def __init__(self, name: str, config: DiskConfig, policy: Policy, quotas: Mapping[str, int], now_s: float) -> None:
        self.files = DiskFiles(config.path, config.capacity)
        super().__init__(name, policy, self.files.file_bytes, quotas)
        manifest = Manifest(config.path)
        try:
            rows = manifest.read()
            file_bytes = self.files.trim()
        except (OSError, DiskError) as error:
            self.files.close()
            raise DiskError(str(error)) from None
        self._budget = WriteBudget(config.path, config.daily_writes) if config.daily_writes is not None else None
        self._io = DiskIo(self.files, manifest, self._budget)
        self._bounce = aligned_buffer(PAGE_BYTES)
        self._recover(rows, file_bytes, now_s)
        self._noted_s = now_s
        for tenant in quotas:  # They may have been larger before.
            while self.is_over_quota(tenant, 0) and (victim := self.leaves.coldest(now_s, tenant)):
                self.remove(victim)
        del rows
        pa.default_memory_pool().release_unused()  # Reading took memory that Arrow and the C library would keep.
        ctypes.CDLL(None).malloc_trim(0)

    def may_write(self, num_bytes: int, now_s: float) -> bool:
        return self._budget is None or self._budget.allows(num_bytes + self.overhead_bytes, now_s)

    def read(self, chunk: Chunk, into: Buffer) -> Future[None]:
        return self._io.read(chunk.key, *divmod(chunk.address, REGION_STRIDE), into)

    def locate(self, chunk: Chunk) -> DiskLocation:
        file, offset = divmod(chunk.address, REGION_STRIDE)
        return DiskLocation(str(self.files.path(file)), offset, self.files.is_direct)

    def write(self, chunk: Chunk, source: "Dram | Disk", original: Chunk) -> Future[None]:
        def content() -> Buffer:  # On the writer's thread, which alone uses the bounce buffer.
            if isinstance(source, Dram):
                return source.view(original)
            if len(self._bounce) < chunk.num_bytes:
                self._bounce = aligned_buffer(chunk.num_bytes)
            place = divmod(original.address, REGION_STRIDE)
            return source.files.read(chunk.key, *place, self._bounce[: chunk.num_bytes])

        if self._budget:
            self._budget.spend(chunk.num_bytes + self.overhead_bytes)
        return self._io.write(_row(chunk), content)

    def note_uses(self, now_s: float) -> list[Future[None]]:
        since_s = self._noted_s
        self._noted_s = now_s - 1  # Turns are recorded a little late.
        return [self._io.write(_row(leaf), None) for leaf in self.leaves if leaf.visit.used_s > since_s]

    def settle(self, *, scrub: bool) -> list[Future[None]]:
        extents = self._allocator.free_extents() if scrub else []
        return [self._io.in_turn(lambda: self.files.wipe(extents))]

    def describe(self) -> dict[str, object]:
        return super().describe() | {"path": str(self.files.folder), "direct_io": self.files.is_direct}

    def close(self) -> None:
        self._io.close()
        self.files.close()

    def _forget(self, chunk: Chunk) -> None:
        super()._forget(chunk)
        self._io.remove(_row(chunk))

    def _recover(self, rows: pa.Table, file_bytes: list[int], now_s: float) -> None:
        files, offsets, sizes = (rows[name].fill_null(0).to_numpy().astype(np.int64) for name in _PLACE_COLUMNS)
        addresses = files * REGION_STRIDE + offsets
        ends = offsets + sizes + self.overhead_bytes
        is_kept = (ends <= np.array([*file_bytes, 0])[np.minimum(files, len(file_bytes))]) & _lie_apart(
            addresses, sizes
        )
        is_kept &= (offsets | sizes) % PAGE_BYTES == 0
        times_s = np.clip(np.nan_to_num(rows["used_s"].to_numpy()), 0, now_s)
        visit = LastUse(0)
        shared: dict[Any, Any] = {}  # Equal tenants and sizes share one object.
        gc.disable()  # It would search the growing tree again and again.
        try:
            for first in range(0, len(rows), _ROWS_AT_ONCE):
                part = slice(first, first + _ROWS_AT_ONCE)
                columns = [rows[name][part].to_pylist() for name in ("key", "parent", "tenant")]
                columns += [column[part].tolist() for column in (sizes, addresses, times_s, is_kept)]
                for index, (key, parent_key, tenant, size, address, used_s, is_sound) in enumerate(
                    zip(*columns, strict=True), first
                ):
                    parent = self.chunks.get(parent_key)
                    if is_sound and key and (parent or parent_key is None):
                        visit = visit if visit.used_s == used_s else LastUse(used_s)
                        tenant = shared.setdefault(tenant, tenant or "")
                        size = shared.setdefault(size, size)
                        self.insert(Chunk(key, parent, visit, tenant, size, address))
                    else:
                        is_kept[index] = False
                        self._io.remove(Row(key))
        finally:
            gc.enable()
        order = np.flatnonzero(is_kept)[np.argsort(addresses[is_kept])]
        self._allocator.exclude(files[order], offsets[order], ends[order])


def start_copy(copy: Copy) -> Future[None]:
    source, original, target, duplicate = copy
    if isinstance(target, Dram):
        assert isinstance(source, Disk)
        return source.read(original, target.view(duplicate))
    assert isinstance(target, Disk) and isinstance(source, Dram | Disk)
    return target.write(duplicate, source, original)


def _row(chunk: Chunk) -> Row:
    parent = chunk.parent.key if chunk.parent else None
    file, offset = divmod(chunk.address, REGION_STRIDE)
    return Row(chunk.key, parent, chunk.tenant, file, offset, chunk.num_bytes, chunk.visit.used_s)


def _lie_apart(addresses: NDArray[np.int64], sizes: NDArray[np.int64]) -> NDArray[np.bool_]:
    """False for each chunk that begins inside another, which only a damaged manifest can say."""
    order = np.argsort(addresses)
    reach = np.maximum.accumulate(addresses[order] + sizes[order] + PAGE_BYTES)
    apart = np.ones(len(order), bool)
    apart[order[1:]] = addresses[order[1:]] >= reach[:-1]
    return apart
