"""Memory as one ingress runs it: the store, the pool and the models, joined."""

import asyncio
import contextvars
import json
import logging
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Literal, ParamSpec, TypeVar

import sqlalchemy as sql

from memplane.agents.ledger.quoting import QuotingWorkflows
from memplane.cluster.config.schema import Config
from memplane.cluster.routing.shard_watch import ShardWatch
from memplane.cluster.serving.internal import Chat
from memplane.cluster.serving.memory import bodies
from memplane.cluster.serving.memory.prefetcher import Prefetcher
from memplane.cluster.serving.memory.prompts import Prompts, assemble, confirm
from memplane.cluster.serving.memory.purges import RECEIPT_S, PurgeStatus
from memplane.cluster.serving.memory.quoting import CapsuleLocator
from memplane.cluster.serving.memory.summariser import Summariser
from memplane.cluster.serving.model_call import ModelCall
from memplane.cluster.serving.replica_set import ReplicaSet
from memplane.cluster.upkeep.service import Upkeep
from memplane.cluster.upkeep.warmer import SHAPING_FIELDS, PromptStart
from memplane.memory import erasure, prompt
from memplane.memory.capsule import Author, Capsule, Erasure, NewCapsule, Receipt, Ref
from memplane.memory.prompt import Entry
from memplane.memory.recall.embedder import SentenceEncoder
from memplane.memory.recall.index import Index
from memplane.memory.recall.search import Searcher
from memplane.memory.recall.usage import UsageHistory
from memplane.memory.revision import Revised
from memplane.memory.store import Store
from memplane.storage.database import OUTAGES
from memplane.wire.errors import ApiError
from memplane.wire.fair_threads import FairThreads
from memplane.wire.members import Members

logger = logging.getLogger(__name__)
P = ParamSpec("P")
T = TypeVar("T")
WRITING_THREADS_EACH = 2
MAX_WAITING_WRITES = 256
MAX_WAITING_PREFETCHES = 16
MAX_WARMED_FIELDS_CHARS = 1 << 14
COMPACT_S = 120.0
FIRST_TOKEN_LEAVES_S = 0.03  # Until then, guessing would compete with it for the interpreter.


class Memory:
    def __init__(
        self,
        config: Config,
        engine: sql.Engine,
        models: Mapping[str, ReplicaSet],
        shards: ShardWatch,
        chat: Chat,
        purges: PurgeStatus,
        upkeep: Members,
    ) -> None:
        """`models` is by alias. Call on the ingress's event loop."""
        settings = config.memory
        encoder = SentenceEncoder(settings.embedding_model)
        searcher = Searcher(Index(engine, encoder.name), encoder)
        self._usage_history = UsageHistory()
        self.store = Store(engine, encoder, QuotingWorkflows())
        self.log = purges.log
        self.prompts = Prompts(self.store, searcher, self._usage_history)
        self.marks = CapsuleLocator(engine)
        self.summary_model = config.summary_model
        self._models = models
        self._purges = purges
        self._upkeep = upkeep
        self._summariser = Summariser(self.store, chat, self.summary_model)
        self._prefetcher = Prefetcher(engine, searcher, self._usage_history, shards, int(settings.prefetch))
        # Writes wait for locks and embed at length. On threads of their own, they hold up no prompt.
        num_threads = min(WRITING_THREADS_EACH, config.connections_per_tenant)
        self._writing = FairThreads("memory", num_threads, MAX_WAITING_WRITES)
        self._prefetches: asyncio.Queue[Callable[[], Awaitable[None]]] = asyncio.Queue(MAX_WAITING_PREFETCHES)
        self._guesser = asyncio.create_task(self._prefetch(), context=contextvars.Context())

    async def write(self, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        result = await asyncio.get_running_loop().run_in_executor(self._writing, partial(work, *args, **kwargs))
        self._upkeep.notify(Upkeep.wake)
        return result

    async def add(self, author: Author, new: NewCapsule, key: str | None) -> Capsule:
        if isinstance(checked := await asyncio.to_thread(self.store.check_new, author, new, key), Capsule):
            return checked
        summary = await self._summariser.summarise(author.tenant, *checked) if new.text is None else None
        return await self.write(self.store.add, author, new, key, summary)

    async def acknowledge(self, revised: Revised) -> Receipt:
        receipt, number = revised
        if number is not None:
            receipt.chunks_purged, receipt.pending_nodes = await self._purges.wait_until_applied(number)
        return receipt

    async def report(self, record: erasure.Record, *, waits: bool) -> Erasure:
        status: Literal["pending", "completed", "dry_run"] = "dry_run"
        pending_nodes: list[str] = []
        if record.purge is not None:
            _, pending_nodes = await self._purges.wait_until_applied(record.purge, RECEIPT_S if waits else 0)
            is_compacted = await self._compact(record) if waits else record.is_compacted
            status = "completed" if is_compacted and not pending_nodes else "pending"
        return Erasure(
            id=record.id,
            status=status,
            erased=record.erased,
            derived=list(record.derived),
            redacted=record.redacted,
            pending_nodes=pending_nodes,
            retained=erasure.retained(self.store.engine),
        )

    async def _compact(self, record: erasure.Record) -> bool:
        with suppress(ConnectionError, TimeoutError, ApiError):
            upkeep = await self._upkeep.any_connection(1.0)
            await asyncio.wait_for(upkeep.call(Upkeep.compact), COMPACT_S)
        return (await asyncio.to_thread(erasure.find_erasure, self.store.engine, record.tenant, record.id)).is_compacted

    async def recall(self, tenant: str, subject: str, query: str, limit: int) -> list[str]:
        """For a workflow."""
        return (await self.prompts.recall(next(iter(self._models.values())), tenant, subject, query, limit))[:limit]

    async def prepare(
        self, call: ModelCall, path: str, body: dict[str, Any], tokenizer: Any, own: Mapping[str, Any]
    ) -> None:
        """Put the call's capsules into its body. `own` is what a call of the cluster's own says of itself."""
        options = call.options
        model = self._models[body["model"]]
        subject = call.options.subject or ""
        if quoted := own.get("quoted"):
            subject, entries = await asyncio.to_thread(
                confirm, self.store.engine, call.tenant, [Ref(**ref) for ref in quoted]
            )
        elif options.capsules or options.recall or subject:
            limit = options.recall.limit if options.recall else 0
            recalled = list[str]()
            if limit:
                recalled = await self.prompts.recall(model, call.tenant, subject, bodies.last_text(body), limit)
            wanted = call.tenant, subject, options.capsules, recalled, limit
            if memory := prompt.render(entries := await asyncio.to_thread(assemble, self.store.engine, *wanted)):
                bodies.put_memory(path, body, memory)
        else:
            return
        call.subject = subject
        call.capsules = prompt.public_refs(entries)
        call.place = partial(self.marks.place, entries, tokenizer)
        if call.capsules and options.cache == "on" and not own.get("is_upkeep") and not path.endswith("/count_tokens"):
            ids = [ref.id for ref in prompt.public_refs(prompt.quoted_entries(entries))]
            self._usage_history.note(call.tenant, subject, ids, time.time())
            if path != "/v1/completions":  # Warming renders a chat.
                self._note_prompt(call.tenant, subject, entries, body)
            call.on_first_token = partial(self._queue_prefetch, model, call.tenant, subject, ids)

    def _note_prompt(self, tenant: str, subject: str, entries: Sequence[Entry], body: Mapping[str, Any]) -> None:
        fields = json.dumps({name: body[name] for name in SHAPING_FIELDS if name in body})
        if len(fields) > MAX_WARMED_FIELDS_CHARS:
            return
        start = PromptStart(tenant, subject, tuple(entry.ref.id for entry in entries), fields)
        self._upkeep.notify(Upkeep.note_prompt, start, frozenset(entry.tag for entry in entries))

    def _queue_prefetch(self, model: ReplicaSet, tenant: str, subject: str, ids: Sequence[str], replica: str) -> None:
        if not self._prefetches.full():
            self._prefetches.put_nowait(partial(self._prefetcher.follow, model, replica, tenant, subject, ids))

    async def _prefetch(self) -> None:
        while True:
            guess = await self._prefetches.get()
            if self._prefetches.empty():
                await asyncio.sleep(FIRST_TOKEN_LEAVES_S)
            try:
                await guess()
            except (*OUTAGES, ApiError):
                pass  # It was only a guess.
            except Exception:
                logger.exception("A prefetch failed.")
