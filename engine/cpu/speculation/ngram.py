"""Drafts by looking up the end of a request's text earlier in the same text."""

import numpy as np
from numpy.typing import NDArray


def propose(tokens: NDArray[np.integer], num_drafts: int, *, min_match: int, max_match: int) -> list[int]:
    """Return what followed the longest earlier match of the last tokens, and of several such the latest."""
    ends = np.flatnonzero(tokens[:-1] == tokens[-1])
    length = 1
    while length < max_match and len(ends):
        longer = ends[ends >= length]
        longer = longer[tokens[longer - length] == tokens[-1 - length]]
        if not len(longer):
            break
        ends = longer
        length += 1
    if not len(ends) or length < min_match:
        return []
    # What follows a match near the end runs out. The text is then in a loop, so the draft goes round it.
    return np.resize(tokens[ends[-1] + 1 :][:num_drafts], num_drafts).tolist()
