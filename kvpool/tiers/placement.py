"""Which chunks are on which tier. It decides, and `Copies` moves the bytes.

Each tier holds whole prefixes of its own, so a disk is of use whatever becomes of the tiers above it. A chunk is copied
down while it is still cooling, so that by the time its room is needed it can usually just be dropped.
"""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

from memplane.kvpool.index.keys import Key, checkpoint_keys
from memplane.kvpool.index.tree import Chunk
from memplane.kvpool.policy.base import ChunkRun, FinishedRequest, LastUse, Policy
from memplane.kvpool.policy.turn_ends import TurnEnds
from memplane.kvpool.tiers.copies import Copies, Copy
from memplane.kvpool.tiers.dram import Dram
from memplane.kvpool.tiers.tier import Tier

IDLE_S = 5.0  # After this, a chunk is copied to disk if any has free room, in case of a crash.
PATIENCE_S = 1.0  # Eviction waits for a short burst of writes. Behind a longer one, it drops what is not yet written.
NOTE_USES_S = 300.0
MAX_COOLING_BYTES = 2 << 30
REMEMBERED_READS = 1 << 14


class Placement:
    def __init__(self, dram: Tier, disks: Sequence[Tier], policy: Policy, copies: Copies) -> None:
        self.dram = dram
        self.disks = disks
        self.copies = copies
        self.tombstones: OrderedDict[Key, None] = OrderedDict()
        """Purged keys. No tier takes them again, and so none takes what follows them."""
        self.is_behind = False
        """The disks may hold what was purged while this node was away, and are not read."""
        self._policy = policy
        self._turn_ends = TurnEnds()
        self._below = {tier: disks[index:] for index, tier in enumerate([dram, *disks])}
        self._read_before: OrderedDict[Key, None] = OrderedDict()
        self._noted_s = 0.0
        self._promotions: list[tuple[Chunk, Tier]] = []

    def record(self, turn: FinishedRequest, now_s: float) -> None:
        runs = self._policy.record(turn, now_s)
        for tier in self._below:
            tier.touch(turn.keys, runs)
            for end in turn.checkpoints:
                visit = next(run.visit for run in runs if run.end >= end)
                tier.touch(checkpoint_keys(turn.keys[end - 1]), [ChunkRun(1, visit)])
        for key in self._turn_ends.record(turn):
            self._drop_checkpoint(key)

    def count_on_disk(self, keys: Sequence[Key]) -> int:
        """None, for a tenant who may have no DRAM to pass them through."""
        count = max((disk.count_ready(keys) for disk in self._readable_disks()), default=0)
        return count if count and self.most_in_dram(keys[0]) else 0

    def most_in_dram(self, key: Key) -> int:
        """How many chunks like this one, which a disk holds, DRAM could hold at once."""
        chunk = next(disk.chunks[key] for disk in self.disks if key in disk.chunks)
        return self.dram.most_chunks(chunk.tenant, chunk.num_bytes)

    def disk_with(self, key: Key) -> Tier | None:
        """The fastest that it can be read from."""
        disks = (disk for disk in self._readable_disks() if key in disk.chunks)
        return next((disk for disk in disks if disk.chunks[key] not in disk.unready), None)

    def disk_for(self, parent: Key | None, wanted: Chunk, now_s: float) -> Tier | None:
        """The fastest that would take `wanted`, and has `parent` or has begun to take it from DRAM."""
        for disk in self.disks:
            if self.copies.is_stalled(disk, "write") or not self._admits(disk, wanted, now_s, forced=False):
                continue
            if parent is None or parent in disk.chunks:
                return disk
            if parent in self.dram.chunks and self._copy(self.dram, self.dram.chunks[parent], disk, now_s):
                return disk
        return None

    def readable_tiers(self) -> list[Tier]:
        return [self.dram, *self._readable_disks()]

    def disk_chunk_s(self, keys: Sequence[Key], first: int, now_s: float) -> float:
        """The mean time to read those of `keys`, from `first` on, that disks hold."""
        total_s = 0.0
        start = first
        for disk in self._readable_disks():
            if (end := disk.count_ready(keys)) > start:
                num_bytes = (end - start) * disk.chunks[keys[0]].num_bytes
                total_s = total_s + self.copies.read_rates[disk].seconds_for(num_bytes, now_s)
                start = end
        return total_s / max(start - first, 1)

    def add(self, key: Key, parent: Chunk | None, visit: LastUse, tenant: str, size: int, now_s: float) -> Chunk | None:
        """Begin a write to DRAM, if room can be made."""
        return self._add(self.dram, Chunk(key, parent, visit, tenant, size), now_s, forced=True)

    def add_passing(self, key: Key, tenant: str, size: int, now_s: float) -> Chunk | None:
        """Likewise, to a bounce buffer."""
        assert isinstance(self.dram, Dram)
        visit = LastUse(now_s, running=True)
        has_room = self._make_room(self.dram, Chunk(key, None, visit, tenant, size), now_s, forced=True)
        return self.dram.begin_passing(key, visit, tenant, size) if has_room else None

    def write_through(self, disk: Tier, chunk: Chunk, parent: Key | None) -> None:
        """Copy it from a bounce buffer to the disk, unless its parent has left that since."""
        visit = chunk.visit
        now_s = chunk.visit.used_s
        if chunk.key not in disk.chunks and (parent is None or parent in disk.chunks):
            wanted = Chunk(chunk.key, disk.chunks[parent] if parent else None, visit, chunk.tenant, chunk.num_bytes)
            if duplicate := self._add(disk, wanted, now_s, forced=True):
                self.copies.begin(Copy(self.dram, chunk, disk, duplicate), now_s)

    def is_making_room(self, now_s: float) -> bool:
        """Whether what found no room may find it in a moment."""
        writing_s = self.copies.writing_for_s(now_s)
        return writing_s is not None and writing_s < PATIENCE_S

    def stage(self, keys: Sequence[Key], visit: LastUse, now_s: float) -> None:
        """Begin to read into DRAM those of `keys` that only disks hold, each from the fastest that does."""
        for disk in self._readable_disks():
            first = self.dram.count_prefix(keys)
            end = disk.count_ready(keys)
            if first < end:
                self._copy(disk, disk.chunks[keys[end - 1]], self.dram, now_s, visit, forced=True)
                if (end := self.dram.count_prefix(keys)) > first and disk is not self.disks[0]:
                    self._note_slow_read(keys[first], self.dram.chunks[keys[end - 1]], disk)

    def is_below(self, tier: Tier, chunk: Chunk) -> bool:
        return any(chunk.key in disk.chunks for disk in self._below[tier])

    def demote(self, tier: Tier, chunk: Chunk, now_s: float, *, forced: bool = False) -> None:
        """Copy it, with what precedes it, to the fastest slower tier where it is worth a write."""
        for disk in self._below[tier]:
            if not self.is_below(tier, chunk) and not self.is_backlogged(tier):
                self._copy(tier, chunk, disk, now_s, forced=forced)

    def is_backlogged(self, tier: Tier) -> bool:
        return self.copies.outgoing_bytes[tier] >= _cooling_bytes(tier)

    def maintain(self, now_s: float, pinned: Iterable[Chunk] = ()) -> None:
        """Call a few times a second."""
        if now_s - self._noted_s > NOTE_USES_S:
            self._noted_s = now_s
            for disk in self.disks:
                disk.note_uses(now_s)
        self.copies.check_disks(now_s)
        promotions = self._promotions
        self._promotions = []
        for chunk, slow_disk in promotions:
            if chunk in self.dram.unready:
                self._promotions.append((chunk, slow_disk))
            elif self.dram.has(chunk):
                faster = self.disks[: self.disks.index(slow_disk)]
                any(self._copy(self.dram, chunk, disk, now_s) for disk in faster)
        for tier, below in self._below.items():
            if below:
                self._cool(tier, now_s)
        for leaf in [*self.dram.leaves, *pinned] if self.disks else ():
            is_idle = now_s - leaf.visit.used_s > IDLE_S and self.dram.has(leaf)
            if is_idle and any(disk.has_room(leaf.tenant, leaf.num_bytes) for disk in self.disks):
                self.demote(self.dram, leaf, now_s)

    def _drop_checkpoint(self, key: Key) -> None:
        """That which follows `key`, unless a pin, a load or a copy holds it."""
        trunks = [(tier, tier.chunks[key]) for tier in self._below if key in tier.chunks]
        firsts = [(tier, child) for tier, chunk in trunks for child in chunk.each_child() if child.is_in_checkpoint]
        if not any(member.num_holds for _, first in firsts for member in first.family()):
            for tier, first in firsts:
                tier.remove(first)

    def _cool(self, tier: Tier, now_s: float) -> None:
        """Demote the chunks that are next to be evicted."""
        num_bytes = _cooling_bytes(tier) - tier.free_bytes - self.copies.outgoing_bytes[tier]
        for leaf in tier.leaves.coldest_first(now_s) if num_bytes > 0 else ():
            if tier.has(leaf):
                self.demote(tier, leaf, now_s)
                for chunk in leaf.to_root():
                    if isinstance(chunk.children, dict) or num_bytes <= 0:
                        break
                    num_bytes -= chunk.num_bytes
            if num_bytes <= 0:
                return

    def _copy(
        self,
        source: Tier,
        last: Chunk,
        target: Tier,
        now_s: float,
        visit: LastUse | None = None,
        *,
        forced: bool = False,
    ) -> bool:
        """Give `target` the prefix that ends with `last`, heads first, as far as it fits. Returns whether all did."""
        if self.copies.is_stalled(target, "write") or not self._admits(target, last, now_s, forced):
            return False
        visit = visit or last.visit
        missing = []
        for chunk in last.to_root():
            if chunk.key in target.chunks:
                break
            if chunk in source.unready:
                return False
            visit = chunk.visit if chunk.visit.used_s >= visit.used_s else visit
            missing.append((chunk, visit))
        source.hold(last)
        for chunk, visit in reversed(missing):
            parent = target.chunks.get(chunk.parent.key) if chunk.parent else None
            wanted = Chunk(chunk.key, parent, visit, chunk.tenant, chunk.num_bytes)
            if not (duplicate := self._add(target, wanted, now_s, forced=forced)):
                break
            self.copies.begin(Copy(source, chunk, target, duplicate), now_s)
        source.release(last)
        return last.key in target.chunks

    def _add(self, tier: Tier, wanted: Chunk, now_s: float, *, forced: bool) -> Chunk | None:
        if wanted.parent:
            tier.hold(wanted.parent)
        added = None
        if self._make_room(tier, wanted, now_s, forced=forced):
            added = tier.begin_write(wanted.key, wanted.parent, wanted.visit, wanted.tenant, wanted.num_bytes)
        if wanted.parent:
            tier.release(wanted.parent)
        return added

    def _make_room(self, tier: Tier, wanted: Chunk, now_s: float, *, forced: bool) -> bool:
        while self._admits(tier, wanted, now_s, forced):
            if tier.has_room(wanted.tenant, wanted.num_bytes):
                return True
            victim = self._victim(tier, wanted, now_s)
            assert victim
            if not self._may_drop(tier, victim, now_s):
                break
            tier.num_evicted += len(tier.remove(victim))
        return False

    def _admits(self, tier: Tier, chunk: Chunk, now_s: float, forced: bool) -> bool:
        if chunk.key in self.tombstones:
            return False
        if not tier.could_hold(chunk.tenant, chunk.num_bytes) or not tier.may_write(chunk.num_bytes, now_s):
            return False
        if tier.has_room(chunk.tenant, chunk.num_bytes):
            return True
        victim = self._victim(tier, chunk, now_s)
        return victim is not None and (forced or self._policy.is_worth_writing(chunk.visit, victim.visit, now_s))

    def _victim(self, tier: Tier, newcomer: Chunk, now_s: float) -> Chunk | None:
        """A tenant at its quota makes room from its own chunks."""
        at_quota = tier.is_over_quota(newcomer.tenant, newcomer.num_bytes)
        return tier.leaves.coldest(now_s, newcomer.tenant if at_quota else None)

    def _may_drop(self, tier: Tier, victim: Chunk, now_s: float) -> bool:
        if not self._below[tier] or self.is_below(tier, victim):
            return True
        if self.is_backlogged(tier):
            return not self.is_making_room(now_s)
        self.demote(tier, victim, now_s)
        return not victim.num_holds and not (self.is_backlogged(tier) and self.is_making_room(now_s))

    def _readable_disks(self) -> list[Tier]:
        return [disk for disk in self.disks if not self.is_behind and not self.copies.is_stalled(disk, "read")]

    def _note_slow_read(self, first: Key, last: Chunk, disk: Tier) -> None:
        if first in self._read_before:
            del self._read_before[first]
            self._promotions.append((last, disk))
        else:
            self._read_before[first] = None
            if len(self._read_before) > REMEMBERED_READS:
                self._read_before.popitem(last=False)


def _cooling_bytes(tier: Tier) -> int:
    return min(tier.capacity_bytes // 4, MAX_COOLING_BYTES)
