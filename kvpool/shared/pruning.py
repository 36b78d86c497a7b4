"""Which chunks of the shared tier stay, after purges and under its cap.

A chunk stays only if an unbroken chain leads to it from the start of a prompt. So a purge reaches every descendant,
even one whose ancestors have since been lost.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Container, Mapping, Sequence
from typing import NamedTuple

from memplane.kvpool.index.keys import Key, differ_only_in_number
from memplane.kvpool.purge import Purge
from memplane.kvpool.shared.segment import Segment

SHARE_OF_QUOTA = 0.95  # So that the next write does not call for another choice.


class Kept(NamedTuple):
    segment: Segment
    num_chunks: int
    """From its first."""
    under: str | None
    """The segment that holds its parent."""

    @property
    def is_whole(self) -> bool:
        return self.num_chunks == self.segment.num_chunks


def survivors(segments: Collection[Segment], purges: Sequence[Purge]) -> list[Kept]:
    """Each comes after the one that it is under."""
    branches = [branch for purge in purges for branch in purge.branches]
    barred = {key for purge in purges for key in purge.keys} | {branch[-1] for branch in branches}
    kept = _reachable(segments, barred)
    if not branches:
        return kept
    following = _following(kept, {key for branch in branches for key in branch[:-1]})
    for branch in branches:
        for key in reversed(branch[:-1]):
            if following[key] - barred:
                break
            barred.add(key)
    return _reachable(segments, barred)


def newest(
    kept: Sequence[Kept], used_s: Mapping[str, float], room_bytes: float, quotas: Mapping[str, int]
) -> list[Kept]:
    """The most recently used that fit. A segment counts as used whenever one under it is."""
    times_s = {each.segment.name: used_s[each.segment.name] for each in kept}
    for segment, _, under in reversed(kept):
        if under:
            times_s[under] = max(times_s[under], times_s[segment.name])
    chosen = []
    tenant_bytes: Counter[str] = Counter()
    for each in sorted(kept, key=lambda each: -times_s[each.segment.name]):  # Stable, so parents stay ahead.
        tenant = each.segment.tenant
        num_bytes = each.segment.offset(each.num_chunks)
        tenant_bytes[tenant] += num_bytes
        if tenant_bytes[tenant] > quotas.get(tenant, math.inf) * SHARE_OF_QUOTA:
            continue
        room_bytes -= num_bytes
        if room_bytes < 0:
            break
        chosen.append(each)
    return chosen


def _reachable(segments: Collection[Segment], barred: Container[Key]) -> list[Kept]:
    children: dict[Key | None, list[Segment]] = defaultdict(list)
    for segment in segments:
        children[segment.parent].append(segment)
    reached: list[tuple[Segment, str | None]] = [(root, None) for root in children.pop(None, ())]
    kept = []
    for segment, under in reached:
        count = 0
        for key in segment.keys:
            if key in barred:
                break
            count += 1
            if key in children:
                reached += [(child, segment.name) for child in children.pop(key)]
        if count:
            kept.append(Kept(segment, count, under))
    return kept


def _following(kept: Sequence[Kept], wanted: Container[Key]) -> dict[Key, set[Key]]:
    """The chunks with which prompts go on after each of `wanted`. Its own checkpoint does not count."""
    following: dict[Key, set[Key]] = defaultdict(set)
    for segment, num_chunks, _ in kept:
        keys = segment.keys[:num_chunks]
        for parent, key in zip([segment.parent, *keys], keys, strict=False):
            if parent and parent in wanted and not differ_only_in_number(key, parent):
                following[parent].add(key)
    return following
