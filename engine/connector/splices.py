"""Finds the sources of a spliced prompt in the pool. It blocks."""

from collections.abc import Sequence
from typing import NamedTuple

from memplane.engine.connector.identity import ChunkFormat
from memplane.engine.connector.reporter import Loaded
from memplane.engine.splice import Source
from memplane.kvpool.hit import Hit, find_chunks
from memplane.kvpool.index.keys import Key
from memplane.kvpool.link import ShardLink


class SpliceRun(NamedTuple):
    source: Source
    position: int
    hit: Hit

    @property
    def end(self) -> int:
        return self.position + self.source.num_tokens


class SplicePlan(NamedTuple):
    pieces: list[SpliceRun]
    """As far as the pool holds them without a gap."""

    @property
    def end(self) -> int:
        return self.pieces[-1].end

    def loaded(self, chunk_tokens: int) -> Loaded:
        """Each token counts for the slowest source before it."""

        def reach(name: str) -> int:
            for source, position, hit in self.pieces:
                if (count := getattr(hit, name) * chunk_tokens - source.stored_at) < source.num_tokens:
                    return position + max(count, 0)
            return self.end

        return Loaded(reach("dram_end"), reach("local_end"), any(piece.hit.is_shared for piece in self.pieces))


def find_prefix(
    link: ShardLink, chunks: ChunkFormat, keys: Sequence[Key], holders: Sequence[str], sources: Sequence[Source]
) -> Hit | SplicePlan | None:
    """The prompt's own chunks, unless its sources reach further."""
    own = find_chunks(link, keys, chunks.num_parts, holders)
    pieces = []
    position = 0
    for source in sources if own else ():
        if not (hit := find_chunks(link, source.keys, chunks.num_parts, holders)):
            break
        if (count := min(hit.end * chunks.chunk_tokens - source.stored_at, source.num_tokens)) > 0:
            pieces.append(SpliceRun(source._replace(num_tokens=count), position, hit))
            position += count
        if count < source.num_tokens:
            break
    return SplicePlan(pieces) if own and position > own.end * chunks.chunk_tokens else own
