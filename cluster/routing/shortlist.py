"""The few replicas of a large fleet that are worth comparing: those near the prompt's KV, and some drawn at random.

Each ingress draws its own, so ingresses that share an old view of the load do not all rush to the same replica.
"""

import random
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import NamedTuple, Self

from memplane.cluster.routing.replica_index import ReplicaIndex, ReplicaState
from memplane.engine.channel.messages import ReplicaInfo
from memplane.kvpool.events.view import Holders, PrefixIndex
from memplane.kvpool.index.keys import Key

BEST_ENGINES = 2
BEST_TIERS = 8
NEAR_REPLICAS = 8  # On the nodes of those tiers, best first.
DRAWN_IDLE = 2
DRAWN_REPLICAS = 6  # With those.


class PrefixMatches(NamedTuple):
    """How many chunks of one prompt each place holds."""

    keys: Sequence[Key]
    engines: dict[str, int]
    tiers: dict[str, dict[int, int]]
    """By node."""
    longest: int
    """On any tier of any node."""
    best: int
    """In engines too, where it may still be in the making."""

    @classmethod
    def of(cls, keys: Sequence[Key], engines: dict[str, int], held: dict[tuple[str, int], int]) -> Self:
        tiers: dict[str, dict[int, int]] = {}
        for (node, tier), count in held.items():
            tiers.setdefault(node, {})[tier] = count
        longest = max(held.values(), default=0)
        return cls(keys, engines, tiers, longest, max([longest, *engines.values()]))


class Shortlist:
    def __init__(self, index: ReplicaIndex, view: PrefixIndex, engines: Holders[str], rng: random.Random) -> None:
        self._index = index
        self._view = view
        self._engines = engines
        self._rng = rng

    def draw(
        self, keys_for: Callable[[ReplicaInfo], Sequence[Key]]
    ) -> tuple[list[ReplicaState], dict[str, PrefixMatches]]:
        """The replicas have free slots, if any does. The matches, by root, cover them and the best holders."""
        index = self._index
        chosen = self._some(index.idle.members, DRAWN_IDLE)
        chosen += self._some(index.with_free_slots.members or index.answering(), DRAWN_REPLICAS - len(chosen))
        rankings = []
        for root, replicas in index.by_root.items():
            keys = keys_for(replicas[0].heartbeat.info)
            engines = self._engines.rank(keys)
            tiers = self._view.holders.rank(keys)
            best_engines = list(islice(engines.best_first(self._rng), BEST_ENGINES))
            best_tiers = list(islice(tiers.best_first(self._rng), BEST_TIERS))
            chosen += self._able(index.replicas[name] for name in best_engines)
            chosen += self._on_nodes(node for node, _ in best_tiers)
            rankings.append((root, keys, engines, tiers, best_engines, best_tiers))
        chosen = list(dict.fromkeys(chosen))
        self._rng.shuffle(chosen)  # The first wins a tie.
        names = [each.id for each in chosen]
        own_tiers = self._view.tiers_of({each.heartbeat.info.node for each in chosen})
        return chosen, {
            root: PrefixMatches.of(keys, engines.counts(best_engines + names), tiers.counts(best_tiers + own_tiers))
            for root, keys, engines, tiers, best_engines, best_tiers in rankings
        }

    def _on_nodes(self, nodes: Iterable[str]) -> list[ReplicaState]:
        found: list[ReplicaState] = []
        for node in dict.fromkeys(nodes):
            found += self._some(self._able(self._index.by_node.get(node, ())), NEAR_REPLICAS - len(found))
            if len(found) == NEAR_REPLICAS:
                break
        return found

    def _able(self, replicas: Iterable[ReplicaState]) -> list[ReplicaState]:
        is_full = not self._index.with_free_slots.members
        return [each for each in replicas if each.is_answering and (each.has_free_slot or is_full)]

    def _some(self, replicas: list[ReplicaState], count: int) -> list[ReplicaState]:
        return self._rng.sample(replicas, count) if len(replicas) > count else replicas.copy()
