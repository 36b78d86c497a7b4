"""Finds which tokens of a new prompt an earlier one had, message by message."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from itertools import accumulate, chain
from typing import NamedTuple

HEADER_TOKENS = 4  # Delimiters this close together end one message and open the next.


class MatchedRun(NamedTuple):
    old: int
    new: int
    length: int


class Alignment(NamedTuple):
    tokens: list[int]
    """The new prompt. Where it has the old one's words, it has the old one's tokens for them."""
    kept: int
    """The length of the prefix that both have."""
    moved: list[MatchedRun]


class Aligner(NamedTuple):
    delimiters: Collection[int]
    decode: Callable[[Sequence[int]], str]

    def align(self, old: Sequence[int], new: Sequence[int], *, finds_moves: bool = False) -> Alignment:
        olds = self._split(old)
        news = self._split(new)
        same = 0
        for before, after in zip(olds, news, strict=False):
            if before != after and self.decode(before) != self.decode(after):
                break
            news[same] = before
            same += 1
        blocks = []
        if finds_moves:
            texts = [[self.decode(part) for part in parts[same:]] for parts in (olds, news)]
            blocks = _match_parts(texts[0], texts[1])
        for was, now, count in blocks:
            news[same + now : same + now + count] = olds[same + was : same + was + count]
        old_starts, new_starts = (list(accumulate(map(len, parts), initial=0))[same:] for parts in (olds, news))
        tokens = list(chain.from_iterable(news))
        kept = old_starts[0]
        while kept < min(len(old), len(tokens)) and old[kept] == tokens[kept]:
            kept += 1
        moved = []
        for was, now, count in blocks:
            skipped = max(kept - new_starts[now], 0)
            if (length := new_starts[now + count] - new_starts[now] - skipped) > 0:
                moved.append(MatchedRun(old_starts[was] + skipped, new_starts[now] + skipped, length))
        return Alignment(tokens, kept, moved)

    def _split(self, tokens: Sequence[int]) -> list[Sequence[int]]:
        starts = [0]
        for index, token in enumerate(tokens):
            if token in self.delimiters and index - starts[-1] > HEADER_TOKENS:
                starts.append(index)
        return [list(tokens[start:end]) for start, end in zip(starts, [*starts[1:], len(tokens)], strict=True)]


def _match_parts(old: Sequence[str], new: Sequence[str]) -> list[MatchedRun]:
    """In linear time. Edits keep the order, so parts that each side has once anchor those around them."""
    counts = Counter(old), Counter(new)
    places = {text: index for index, text in enumerate(old) if counts[0][text] == counts[1][text] == 1}
    anchors = [(places[text], index) for index, text in enumerate(new) if text in places]
    pairs = list[tuple[int, int]]()
    was = 0
    now = 0
    for old_end, new_end in (*anchors, (len(old), len(new))):
        if old_end < was:
            continue
        room = min(old_end - was, new_end - now)
        back = 0
        while back < room and old[old_end - back - 1] == new[new_end - back - 1]:
            back += 1
        pairs += [(was + step, now + step) for step in range(room - back) if old[was + step] == new[now + step]]
        pairs += [(old_end + step, new_end + step) for step in range(-back, old_end < len(old))]
        was = old_end + 1
        now = new_end + 1
    matches: list[MatchedRun] = []
    for was, now in pairs:
        if matches and (was - matches[-1].old == now - matches[-1].new == matches[-1].length):
            matches[-1] = matches[-1]._replace(length=matches[-1].length + 1)
        else:
            matches.append(MatchedRun(was, now, 1))
    return matches
