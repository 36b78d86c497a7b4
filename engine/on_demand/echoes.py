"""Where the latest tokens have stood before, inside the window and beyond it. It needs only NumPy.

Most of what full attention gains is the copying of what followed them then. The model's local pass cannot know of
that, and the tokens alone tell it.
"""

import math

import numpy as np
from numpy.typing import NDArray

_LENGTHS = 1, 2, 3, 4, 6, 10
_PER_LENGTH = 7
NUM_ECHOES = _PER_LENGTH * len(_LENGTHS)
_MOST_PLACES = 64  # The latest are enough to tell what follows, and bound the time.


def echoes(tokens: NDArray[np.int64], window: int) -> list[float]:
    """For the step whose input is the last of `tokens`."""
    found: list[float] = []
    last, edge = len(tokens) - 1, len(tokens) - window
    ends, matched = np.flatnonzero(tokens[:last] == tokens[last]), 1
    for length in _LENGTHS:
        while matched < length and len(ends):
            ends = ends[(tokens[ends - matched] == tokens[max(last - matched, 0)]) & (ends >= matched)]
            matched += 1
        if not len(ends):
            break
        split = int(ends.searchsorted(edge))
        far, near = (tokens[part[-_MOST_PLACES:] + 1].tolist() for part in (ends[:split], ends[split:]))
        found += _compare(far, near, tokens[max(edge, 0) :])
    return found + [0.0] * (NUM_ECHOES - len(found))


def _compare(far: list[int], near: list[int], window: NDArray[np.int64]) -> list[float]:
    """Of the tokens that followed one ending, beyond the window and in it."""
    of_near = [1.0, math.log(len(near)) / 2, near.count(near[-1]) / len(near)] if near else [0.0] * 3
    if not far:
        return [0.0] * 4 + of_near
    is_unseen = far[-1] not in window
    news = sum(token not in near for token in far) / len(far)
    return [news, math.log(len(far)) / 2, news * far.count(far[-1]) / len(far), float(is_unseen), *of_near]
