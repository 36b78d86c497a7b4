"""PLACEMEM's utility of a capsule on a replica, as text or as KV.

U = w1 reuse + w2 compute saved + w3 relevance - w4 staleness risk - w5 remote bytes - w6 target load

Recall takes three candidates for each place, and keeps those with the highest utility. Each term runs from 0 to 1.
Reuse counts uses with a half-life of a day. Compute saved is the share of a capsule's chunks that a replica would load,
after the prefix that it last followed. Remote bytes is the time of that load at the tiers' measured speeds. The weights
are chosen, not learned, so that the other terms decide only between capsules of like relevance.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

from memplane.storage.database import Row

# Compute saved, remote bytes and load are all times, and weigh the same. So the best replica and mode for a prompt are
# those with the least time to its first token, which is what the router and the connector choose.
REUSE_WEIGHT = 0.03
TIME_WEIGHT = 0.05
RELEVANCE_WEIGHT = 1.0
STALENESS_WEIGHT = 0.05
USES_AT_HALF = 4
DAY_S = 24 * 3600


class ReuseEstimate(NamedTuple):
    """A way to put a capsule before a model. Each term is a share of the time that prefilling it would take."""

    saved: float = 0.0
    fetch: float = 0.0
    wait: float = 0.0
    """Beyond that on the replica with the shortest queue."""


AS_TEXT = ReuseEstimate()


def utility(row: Row, relevance: float, uses: float, estimates: Iterable[ReuseEstimate], now_s: float) -> float:
    """On its best replica, in its best mode."""
    return (
        REUSE_WEIGHT * uses / (uses + USES_AT_HALF)
        + RELEVANCE_WEIGHT * relevance
        - STALENESS_WEIGHT * staleness_risk(row, now_s)
        + TIME_WEIGHT * max(each.saved - each.fetch - each.wait for each in (AS_TEXT, *estimates))
    )


def staleness_risk(row: Row, now_s: float) -> float:
    """The chance of a correction within a day at its rate so far, or the share of its window that has passed."""
    corrections_per_day = (row.version - 1) / (1 + max(now_s - row.created_at, 0) / DAY_S)
    opened_s = row.updated_at if row.valid_from is None else row.valid_from
    passed = (now_s - opened_s) / (row.expires_at - opened_s) if (row.expires_at or 0) > opened_s else 0.0
    return max(1 - math.exp(-corrections_per_day), min(passed, 1.0))
