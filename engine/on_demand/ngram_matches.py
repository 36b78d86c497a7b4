"""Where the latest tokens have stood before, inside the window and beyond it. It needs only NumPy.

Most of what full attention gains is the copying of what followed them then. So a local step also attends to those
tokens, and the head is told how well they match.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_LENGTHS = 1, 2, 3, 4, 6, 10
_PER_LENGTH = 7
NUM_MATCH_FEATURES = _PER_LENGTH * len(_LENGTHS)
_MOST_MATCHES = 64
MOST_RECALLED = 128
# One token is enough to go on with a copy. To begin one, a model must also see what stands around it.
_NUM_PASSAGES = 2
_AROUND = range(-16, 16)


class NgramMatches(NamedTuple):
    features: list[float]
    recalled: list[int]
    """Places between the sinks and the window: around the best matches, and after each of the others.

    The longest match is the best, and then the latest.
    """


def find_matches(tokens: NDArray[np.int64], window: int, sinks: int) -> NgramMatches:
    """For the step whose input is the last of `tokens`."""
    features = list[float]()
    recalled = list[int]()
    last = len(tokens) - 1
    edge = len(tokens) - window
    ends = np.flatnonzero(tokens[:last] == tokens[last])
    matched = 1
    for length in _LENGTHS:
        while matched < length and len(ends):
            ends = ends[(tokens[ends - matched] == tokens[max(last - matched, 0)]) & (ends >= matched)]
            matched += 1
        if not len(ends):
            break
        split = int(ends.searchsorted(edge))
        far, near = (part[-_MOST_MATCHES:] + 1 for part in (ends[:split], ends[split:]))
        features += _compare(tokens[far].tolist(), tokens[near].tolist(), tokens[max(edge, 0) :])
        recalled = far[::-1].tolist() + recalled
    recalled = list(dict.fromkeys(recalled))
    around = [place + offset for place in recalled[:_NUM_PASSAGES] for offset in _AROUND]
    recalled = [place for place in dict.fromkeys(around + recalled) if sinks <= place < edge]
    return NgramMatches(features + [0.0] * (NUM_MATCH_FEATURES - len(features)), recalled[:MOST_RECALLED])


def _compare(far: list[int], near: list[int], window: NDArray[np.int64]) -> list[float]:
    """Of the tokens that followed one ending, beyond the window and in it."""
    of_near = [1.0, math.log(len(near)) / 2, near.count(near[-1]) / len(near)] if near else [0.0] * 3
    if not far:
        return [0.0] * 4 + of_near
    is_unseen = far[-1] not in window
    novel_share = sum(token not in near for token in far) / len(far)
    return [
        novel_share,
        math.log(len(far)) / 2,
        novel_share * far.count(far[-1]) / len(far),
        float(is_unseen),
        *of_near,
    ]
