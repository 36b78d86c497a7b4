"""When a capsule is used, has its node bring into DRAM the KV of those that are likely to be needed next.

A guess scores the share of times that it followed one of the prompt's last two capsules, plus half its likeness in
meaning. The KV that is fetched is that of the last new prompt that held the capsule, so this helps where prompts begin
in ways that recur. Guesses take at most `memory.prefetch` and half of a node's DRAM, and the oldest gives way. One that
is not used in two minutes counts as wasted.
"""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Sequence

import sqlalchemy as sql

from memplane.cluster.routing.shard_watch import ShardWatch
from memplane.cluster.serving.replica_set import ReplicaSet
from memplane.kvpool.index.keys import part_keys
from memplane.memory import purge_log
from memplane.memory.purge_log import Place
from memplane.memory.recall.index import MEANING_SHARE
from memplane.memory.recall.search import Searcher
from memplane.memory.recall.usage import UsageHistory

NUM_NEIGHBOURS = NUM_GUESSES = 4
SEEDS_PER_PROMPT = 2
MEANING_WEIGHT = 0.5
LEAST_SCORE = 0.2
NEIGHBOURS_LAST_S = 60.0
REMEMBERED_NEIGHBOURS = 10_000


class Prefetcher:
    def __init__(
        self, engine: sql.Engine, searcher: Searcher, usage_history: UsageHistory, shards: ShardWatch, budget_bytes: int
    ) -> None:
        self._engine = engine
        self._searcher = searcher
        self._usage_history = usage_history
        self._shards = shards
        self._budget_bytes = budget_bytes
        self._neighbours: OrderedDict[tuple[str, str, str], tuple[float, dict[str, float]]] = OrderedDict()

    async def follow(self, model: ReplicaSet, replica: str, tenant: str, subject: str, ids: Sequence[str]) -> None:
        """`ids` are in a prompt that this replica has just begun to answer. One call at a time."""
        info = model.info(replica)
        if not self._budget_bytes or not info or not info.cache.root or not self._shards.has_slow_tiers():
            return
        scores: dict[str, float] = {}
        for seed in ids[-SEEDS_PER_PROMPT:]:
            after = self._usage_history.successors(tenant, seed)
            similar = await self._similar(tenant, subject, seed)
            for other in (after.keys() | similar.keys()).difference(ids):
                scores[other] = max(scores.get(other, 0), after.get(other, 0) + similar.get(other, 0))
        likely = sorted((other for other in scores if scores[other] >= LEAST_SCORE), key=lambda other: -scores[other])
        places = await asyncio.to_thread(self._places, tenant, likely, info.cache.root) if likely else {}
        guesses = []
        for place in [places[other] for other in likely if other in places][:NUM_GUESSES]:
            held = self._shards.view.holders.match(place.keys)
            here = max((count for (node, _), count in held.items() if node == info.node), default=0)
            others = list({node for (node, _), count in held.items() if count > here})[:2]
            guesses += [(part_keys(place.keys, part), others) for part in range(info.cache.num_parts)]
        if guesses:
            await self._shards.prefetch(info.node, guesses, self._budget_bytes)

    async def _similar(self, tenant: str, subject: str, capsule_id: str) -> dict[str, float]:
        name = (tenant, subject, capsule_id)
        found_s, scores = self._neighbours.pop(name, (0.0, {}))
        if not found_s or time.monotonic() - found_s > NEIGHBOURS_LAST_S:
            found_s = time.monotonic()
            scores = await asyncio.to_thread(self._search, *name)
        self._neighbours[name] = found_s, scores
        if len(self._neighbours) > REMEMBERED_NEIGHBOURS:
            self._neighbours.popitem(last=False)
        return scores

    def _search(self, tenant: str, subject: str, capsule_id: str) -> dict[str, float]:
        found = self._searcher.neighbours(tenant, subject, capsule_id, NUM_NEIGHBOURS + 1)
        return {each.row.id: MEANING_WEIGHT * each.relevance / MEANING_SHARE for each in found}

    def _places(self, tenant: str, ids: Sequence[str], root: str) -> dict[str, Place]:
        with self._engine.connect() as db:
            return purge_log.find_places(db, tenant, ids, [root])
