"""Memory as one ingress runs it: the store, the pool and the models, joined, and the upkeep that goes on by itself."""

import asyncio
import contextvars
import logging
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, ParamSpec, TypeVar

import sqlalchemy as sql

from memplane.agents.ledger.quoting import QuotingWorkflows
from memplane.cluster.config.schema import Config
from memplane.cluster.routing.replica_set import ReplicaSet
from memplane.cluster.routing.shard_watch import ShardWatch
from memplane.cluster.serving.memory import bodies
from memplane.cluster.serving.memory.prefetcher import Prefetcher
from memplane.cluster.serving.memory.prompts import Prompts
from memplane.cluster.serving.memory.quoting import Marks
from memplane.cluster.serving.model_call import ModelCall
from memplane.cluster.upkeep.purger import RECEIPT_S, Purger
from memplane.cluster.upkeep.writer import Chat, Writer
from memplane.memory import erasure, prompt
from memplane.memory.capsule import Author, Capsule, Erasure, NewCapsule, Receipt, Ref
from memplane.memory.purge_log import PurgeLog
from memplane.memory.recall.embedder import SentenceEncoder
from memplane.memory.recall.habits import Habits
from memplane.memory.recall.index import Index
from memplane.memory.revision import Revised
from memplane.memory.store import Store
from memplane.storage.database import OUTAGES, Row
from memplane.wire.errors import ApiError

logger = logging.getLogger(__name__)
P = ParamSpec("P")
T = TypeVar("T")
UPKEEP_S, AFTER_FAILURE_S = 1.0, 10.0
WRITING_THREADS = 4
WAITING_PREFETCHES = 16
FIRST_TOKEN_LEAVES_S = 0.03  # Until then, guessing would compete with it for the interpreter.


class Memory:
    def __init__(
        self, config: Config, engine: sql.Engine, models: Mapping[str, ReplicaSet], shards: ShardWatch, chat: Chat
    ) -> None:
        """`models` is by alias. Call on the ingress's event loop."""
        settings, self._models, self._habits = config.memory, models, Habits()
        self.store = Store(engine, SentenceEncoder(settings.embedding_model), QuotingWorkflows())
        index, self.log = Index(engine, settings.embedding_model), PurgeLog(engine)
        self.prompts, self.marks = Prompts(self.store, index, self._habits), Marks(engine)
        self.purger = Purger(self.log, shards, list(dict.fromkeys(models.values())))
        self.summary_model = settings.summary_model or config.models[0].alias[0]
        self._writer = Writer(self.store, self.prompts, chat, self.summary_model)
        self._prefetcher = Prefetcher(engine, index, self._habits, shards, settings.prefetch)
        # Writes wait for locks and embed at length. On threads of their own, they hold up no prompt.
        self._writing = ThreadPoolExecutor(WRITING_THREADS, "memplane-memory")
        self._compacting = asyncio.Lock()
        self._prefetches: asyncio.Queue[Callable[[], Awaitable[None]]] = asyncio.Queue(WAITING_PREFETCHES)
        self._warmed_through = self.purger.latest
        for model in models.values():
            model.fleet.lets_serve = self.purger.lets_serve
        chores: Sequence[Callable[[], Awaitable[bool]]] = (
            partial(self.write, self.store.expire_due),
            partial(self.write, self.store.embed_due),
            self._compact,
            self._writer.rebuild_one,
            self._warm,
            self._prefetch,
        )
        work = [self.purger.run(), *map(_keep_doing, chores)]
        self._tasks = [asyncio.create_task(each, context=contextvars.Context()) for each in work]

    async def write(self, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._writing, partial(work, *args, **kwargs))

    async def add(self, author: Author, new: NewCapsule, key: str | None) -> Capsule:
        if isinstance(checked := await asyncio.to_thread(self.store.check_new, author, new, key), Capsule):
            return checked
        summary = await self._writer.summarise(author.tenant, *checked) if new.text is None else None
        return await self.write(self.store.add, author, new, key, summary)

    async def acknowledge(self, revised: Revised) -> Receipt:
        receipt, number = revised
        if number is not None:
            receipt.chunks_purged, receipt.pending_nodes = await self.purger.see_through(number)
        return receipt

    async def report(self, entry: Row, *, waits: bool) -> Erasure:
        """`entry` is a row of `erasures`."""
        _, pending_nodes = await self.purger.see_through(entry.purge, RECEIPT_S if waits else 0)
        if waits:
            await self._compact()
            entry = await asyncio.to_thread(erasure.find_erasure, self.store.engine, entry.tenant, entry.id)
        return Erasure(
            id=entry.id,
            status="completed" if entry.is_compacted and not pending_nodes else "pending",
            erased=entry.erased,
            pending_nodes=pending_nodes,
            retained=erasure.retained(self.store.engine),
        )

    async def recall(self, tenant: str, subject: str, query: str, limit: int) -> list[str]:
        """For a workflow."""
        return (await self.prompts.recall(next(iter(self._models.values())), tenant, subject, query, limit))[:limit]

    async def prepare(
        self, call: ModelCall, path: str, body: dict[str, Any], tokenizer: Any, own: Mapping[str, Any]
    ) -> None:
        """Put the call's capsules into its body. `own` is what a call of the cluster's own says of itself."""
        options, model, subject = call.options, self._models[body["model"]], call.options.subject or ""
        if quoted := own.get("quoted"):
            subject, entries = await asyncio.to_thread(
                self.prompts.confirm, call.tenant, [Ref(**ref) for ref in quoted]
            )
        elif options.capsules or options.recall or subject:
            limit, recalled = options.recall.limit if options.recall else 0, list[str]()
            if limit:
                recalled = await self.prompts.recall(model, call.tenant, subject, bodies.last_text(body), limit)
            wanted = call.tenant, subject, options.capsules, recalled, limit
            if memory := prompt.render(entries := await asyncio.to_thread(self.prompts.assemble, *wanted)):
                bodies.put_memory(path, body, memory)
        else:
            return
        call.capsules, call.place = prompt.public_refs(entries), partial(self.marks.place, entries, tokenizer)
        if call.capsules and options.cache == "on" and not own.get("is_upkeep") and not path.endswith("/count_tokens"):
            ids = [ref.id for ref in prompt.public_refs(prompt.quoted_entries(entries))]
            self._habits.note(call.tenant, subject, ids, time.time())
            if path != "/v1/completions":  # Warming renders a chat.
                self._writer.note_prompt(call.tenant, subject, entries, body)
            call.on_first_token = partial(self._queue_prefetch, model, call.tenant, subject, ids)

    def _queue_prefetch(self, model: ReplicaSet, tenant: str, subject: str, ids: Sequence[str], replica: str) -> None:
        if not self._prefetches.full():
            self._prefetches.put_nowait(partial(self._prefetcher.follow, model, replica, tenant, subject, ids))

    async def _prefetch(self) -> bool:
        guess = await self._prefetches.get()
        if self._prefetches.empty():
            await asyncio.sleep(FIRST_TOKEN_LEAVES_S)
        await guess()
        return True

    async def _compact(self) -> bool:
        async with self._compacting:
            await self.write(erasure.compact, self.store.engine)
        return False

    async def _warm(self) -> bool:
        if self._warmed_through < self.purger.latest:
            for purge, tags in await asyncio.to_thread(self.log.page, self._warmed_through):
                self._writer.note_purge(tags, is_erasure=purge.scrubs)
                self._warmed_through = purge.number
        return await self._writer.warm_one()


async def _keep_doing(chore: Callable[[], Awaitable[bool]]) -> None:
    """A chore says whether there may be more to do at once."""
    while True:
        try:
            if not await chore():
                await asyncio.sleep(UPKEEP_S)
        except (*OUTAGES, ApiError) as error:
            logger.warning("The upkeep of memory waits: %s", getattr(error, "message", type(error).__name__))
            await asyncio.sleep(AFTER_FAILURE_S)
        except Exception:
            logger.exception("The upkeep of memory failed.")
            await asyncio.sleep(AFTER_FAILURE_S)
