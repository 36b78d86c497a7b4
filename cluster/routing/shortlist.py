"""The few replicas of a large fleet that are worth comparing: those near the prompt's KV, and some drawn at random.

Each ingress draws its own, so ingresses that share an old view of the load do not all rush to the same replica.
"""

import random
from collections.abc import Callable, Collection, Sequence
from itertools import islice
from typing import NamedTuple, Self

from memplane.cluster.routing.roster import Replica, Roster
from memplane.engine.channel.messages import ReplicaInfo
from memplane.kvpool.events.view import Holders, View
from memplane.kvpool.index.keys import Key

BEST_ENGINES = 4
BEST_TIERS = 8
NEAR_REPLICAS = 8  # On the nodes of those tiers, best first.
DRAWN_IDLE = 2
DRAWN_REPLICAS = 6  # With those.


class Matches(NamedTuple):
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
    def __init__(self, roster: Roster, view: View, engines: Holders[str], rng: random.Random) -> None:
        self._roster = roster
        self._view = view
        self._engines = engines
        self._rng = rng

    def draw(self, keys_for: Callable[[ReplicaInfo], Sequence[Key]]) -> tuple[list[Replica], dict[str, Matches]]:
        """The replicas have seats, if any does. The matches, by root, cover them and the best holders."""
        seated = self._roster.seated or {each.id: each for each in self._roster.answering()}
        chosen = set(self._some(list(self._roster.idle), DRAWN_IDLE))
        chosen.update(self._some(list(seated), DRAWN_REPLICAS - len(chosen)))
        rankings = []
        for root, replicas in self._roster.by_root.items():
            keys = keys_for(replicas[0].heartbeat.info)
            engines = self._engines.rank(keys)
            tiers = self._view.holders.rank(keys)
            best_engines = list(islice(engines.best_first(self._rng), BEST_ENGINES))
            best_tiers = list(islice(tiers.best_first(self._rng), BEST_TIERS))
            chosen.update(name for name in best_engines if name in seated)
            chosen.update(self._on_nodes([node for node, _ in best_tiers], seated))
            rankings.append((root, keys, engines, tiers, best_engines, best_tiers))
        replicas = [seated[name] for name in sorted(chosen)]
        self._rng.shuffle(replicas)  # The first wins a tie.
        own_tiers = self._view.tiers_of({each.heartbeat.info.node for each in replicas})
        return replicas, {
            root: Matches.of(keys, engines.counts([*best_engines, *chosen]), tiers.counts(best_tiers + own_tiers))
            for root, keys, engines, tiers, best_engines, best_tiers in rankings
        }

    def _on_nodes(self, nodes: list[str], seated: Collection[str]) -> list[str]:
        found: list[str] = []
        for node in dict.fromkeys(nodes):
            names = [each.id for each in self._roster.by_node.get(node, ()) if each.id in seated]
            found += self._some(names, NEAR_REPLICAS - len(found))
            if len(found) == NEAR_REPLICAS:
                break
        return found

    def _some(self, names: list[str], count: int) -> list[str]:
        return self._rng.sample(names, count) if len(names) > count else names
