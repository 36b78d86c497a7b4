"""Finds where a model with windows or recurrent states can resume: after a checkpoint that is whole. It blocks."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from memplane.kvpool.hit import Hit, find_chunks
from memplane.kvpool.index.keys import Key, checkpoint_keys, part_keys
from memplane.kvpool.link import ShardLink
from memplane.kvpool.server import ShardServer


class CheckpointHit(NamedTuple):
    end: int
    """In chunks of the prompt."""
    keys: list[Key]
    """Of those chunks, and then of the checkpoint's."""
    hit: Hit

    def saved_s(self, num_in_engine: float, compute_chunk_s: float) -> float:
        return (self.end - num_in_engine) * compute_chunk_s - self.hit.load_s(len(self.keys))


class CheckpointHits(NamedTuple):
    choices: list[CheckpointHit]
    """This node's latest, and a later one of another node's or the shared tier's."""
    fork: int
    """After how many chunks the prompt leaves all that the pool holds."""

    def best(self, num_in_engine: float, compute_chunk_s: float) -> CheckpointHit | None:
        gainful = [each for each in self.choices if each.saved_s(num_in_engine, compute_chunk_s) > 0]
        return max(gainful, key=lambda each: each.saved_s(num_in_engine, compute_chunk_s), default=None)


def find_checkpoint_hits(
    link: ShardLink, keys: Sequence[Key], num_parts: int, holders: Sequence[str], count_chunks: Callable[[int], int]
) -> CheckpointHits | None:
    """`count_chunks` gives the length of the checkpoint after so many chunks. None if the shard is away."""
    local = []
    anywhere = []
    forks = []
    try:
        with link.use() as shard:
            for own_keys in (part_keys(keys, part) for part in range(num_parts)):
                found = [shard.call(ShardServer.checkpoints, own_keys)]
                if holders and len(keys) not in found[0].ends:
                    found += shard.call(ShardServer.find_remote_checkpoints, own_keys, holders)
                local.append(set(found[0].ends))
                anywhere.append({end for each in found for end in (*each.ends, *each.shared_ends)})
                forks.append(max(each.num_chunks for each in found))
    except ConnectionError:
        return None
    choices: list[CheckpointHit] = []
    for ends, nodes in ((local, ()), (anywhere, holders)):
        for end in sorted(set.intersection(*ends), reverse=True):
            if choices and end <= choices[-1].end:
                break
            chain = [*keys[:end], *checkpoint_keys(keys[end - 1], count_chunks(end))]
            if (hit := find_chunks(link, chain, num_parts, nodes)) and hit.end == len(chain):
                choices.append(CheckpointHit(end, chain, hit))
    return CheckpointHits(choices, min(forks))
