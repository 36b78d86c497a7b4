"""Finds which tokens of a new prompt an earlier one had, message by message."""

from collections.abc import Callable, Collection, Sequence
from difflib import SequenceMatcher
from itertools import accumulate, chain
from typing import NamedTuple

HEADER_TOKENS = 4  # Delimiters this close together end one message and open the next.


class Match(NamedTuple):
    old: int
    new: int
    length: int


class Alignment(NamedTuple):
    tokens: list[int]
    """The new prompt. Where it has the old one's words, it has the old one's tokens for them."""
    kept: int
    """The length of the prefix that both have."""
    moved: list[Match]


class Aligner(NamedTuple):
    delimiters: Collection[int]
    decode: Callable[[Sequence[int]], str]

    def align(self, old: Sequence[int], new: Sequence[int], *, finds_moves: bool = False) -> Alignment:
        olds, news, same = self._split(old), self._split(new), 0
        for before, after in zip(olds, news, strict=False):
            if before != after and self.decode(before) != self.decode(after):
                break
            news[same] = before
            same += 1
        blocks = []
        if finds_moves:
            texts = [[self.decode(part) for part in parts[same:]] for parts in (olds, news)]
            blocks = SequenceMatcher(None, texts[0], texts[1], autojunk=False).get_matching_blocks()[:-1]
        for was, now, count in blocks:
            news[same + now : same + now + count] = olds[same + was : same + was + count]
        old_starts, new_starts = (list(accumulate(map(len, parts), initial=0))[same:] for parts in (olds, news))
        tokens, kept = list(chain.from_iterable(news)), old_starts[0]
        while kept < min(len(old), len(tokens)) and old[kept] == tokens[kept]:
            kept += 1
        moved = []
        for was, now, count in blocks:
            skipped = max(kept - new_starts[now], 0)
            if (length := new_starts[now + count] - new_starts[now] - skipped) > 0:
                moved.append(Match(old_starts[was] + skipped, new_starts[now] + skipped, length))
        return Alignment(tokens, kept, moved)

    def _split(self, tokens: Sequence[int]) -> list[Sequence[int]]:
        starts = [0]
        for index, token in enumerate(tokens):
            if token in self.delimiters and index - starts[-1] > HEADER_TOKENS:
                starts.append(index)
        return [list(tokens[start:end]) for start, end in zip(starts, [*starts[1:], len(tokens)], strict=True)]
