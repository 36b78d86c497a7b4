"""An ingress: it answers HTTP, and holds a channel to every replica. It can run with no Ray."""

import asyncio
import json
import os
from collections.abc import Awaitable
from contextlib import suppress
from copy import deepcopy
from typing import TYPE_CHECKING, Any

from starlette.types import Message

from memplane.actors.start_errors import explained
from memplane.cluster.config.schema import Config
from memplane.cluster.http.app import Services, build_app
from memplane.cluster.http.auth import Caller, Keyring
from memplane.cluster.http.gateway import Gateway
from memplane.cluster.http.listener import Listener
from memplane.cluster.http.model_routes import ModelRoutes
from memplane.cluster.http.openapi import describe_with_vllm
from memplane.cluster.peers import Peers
from memplane.cluster.routing.shard_watch import ShardWatch
from memplane.cluster.serving.ingress_sync import IngressSync
from memplane.cluster.serving.internal import IngressService
from memplane.cluster.serving.memory.purges import PurgeStatus
from memplane.cluster.serving.memory.service import Memory
from memplane.cluster.serving.pool_switch import PoolSwitch
from memplane.cluster.serving.recent_requests import RecentRequests
from memplane.cluster.serving.replica_set import ReplicaSet
from memplane.cluster.serving.request_log import RequestLog
from memplane.cluster.serving.responses.service import Responses
from memplane.cluster.serving.sessions.service import Sessions
from memplane.cluster.serving.token_rates import TokenRates
from memplane.engine.parsers import without_thinking
from memplane.engine.protocols.app import REQUEST_TYPES, Protocols
from memplane.engine.protocols.parsing import chosen_reasoning_parser, confine_parsers
from memplane.engine.protocols.paths import CHAT_PATH
from memplane.engine.protocols.prompter import Prompter
from memplane.storage.database import OUTAGES, open_database, outage_error
from memplane.wire.errors import ApiError
from memplane.wire.fair_threads import TENANT, FairThreads
from memplane.wire.open_files import allow_many_sockets

if TYPE_CHECKING:
    from memplane.cluster.serving.spans import Spans

FIRST_HEARTBEAT_S = 1.0
HAND_OVER_S = 2.0
POLL_S = 0.05
READING_THREADS_EACH = 4
COLLECTOR_VARIABLES = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")


class Ingress:
    listener: Listener
    service: IngressService

    def __init__(self, name: str, config: Config, peers: Peers, worker: Any) -> None:
        """`worker` is a handle to the workflow workers. Call on the event loop."""
        self._name = name
        self._config = config
        self._peers = peers
        self._worker = worker
        self._recent = RecentRequests(peers.ingresses.secret)
        self._rates = TokenRates(config.tokens_per_minute, config.http.replicas)
        self.sync = IngressSync(name, peers.ingresses, self._recent, self._rates)
        self._log = RequestLog(name, self.sync.add)
        self._spans: Spans | None = None
        self._shards = ShardWatch(peers.shards)
        self._models: list[ReplicaSet] = []
        self._own_fields: dict[str, dict[str, Any]] = {}
        self._own_calls: set[asyncio.Task[None]] = set()

    async def start(self, node_ip: str | None = None) -> None:
        """With `node_ip`, it also takes the connections that other nodes forward."""
        allow_many_sockets()
        threads = FairThreads("reads", min(READING_THREADS_EACH, self._config.connections_per_tenant))
        asyncio.get_running_loop().set_default_executor(threads)
        with explained("ingress"):
            self._start_spans()
        with explained("memory"):
            database = await asyncio.to_thread(
                open_database, self._config.database_target, self._config.connections_each
            )
        purges = PurgeStatus(database, self._peers)
        protocols: dict[str, Protocols] = {}
        replica_sets: dict[str, ReplicaSet] = {}
        for model, members in zip(self._config.models, self._peers.replicas, strict=True):
            alias = model.alias[0]
            with explained(alias):
                own = Protocols(model)
                replicas = ReplicaSet(
                    alias, members, self._config, self._shards, own.output_processor, purges.is_caught_up
                )
                replicas.on_max_tokens = own.set_max_tokens
                await own.start(replicas.generate)
            confine_parsers(model, own.app.state)
            # Thoughts would use up the few tokens that the cluster's own calls have.
            own_fields = without_thinking(chosen_reasoning_parser(model, own.app.state))
            self._own_fields |= dict.fromkeys(model.served_names, own_fields)
            self._models.append(replicas)
            protocols |= dict.fromkeys(model.served_names, own)
            replica_sets |= dict.fromkeys(model.served_names, replicas)

        self._protocols = protocols
        memory = Memory(self._config, database, replica_sets, self._shards, self.chat, purges, self._peers.upkeep)
        prompters = {own: Prompter(own) for own in protocols.values()}
        by_alias = {alias: prompters[own] for alias, own in protocols.items()}
        sessions = Sessions(memory, replica_sets, by_alias, self._shards, self._log)
        switch = PoolSwitch(database, self._models, self._peers.ingresses)
        responses = Responses(sessions, self._config.memory.response_days)
        self._model_routes = ModelRoutes(protocols, self._log, self._rates, self._shards, sessions, responses)
        services = Services(
            config=self._config,
            database=database,
            peers=self._peers,
            worker=self._worker,
            models=self._models,
            protocols=protocols,
            model_routes=self._model_routes,
            sessions=sessions,
            responses=responses,
            switch=switch,
            sync=self.sync,
            rates=self._rates,
        )
        app = build_app(services)
        describe_with_vllm(app, next(iter(protocols.values())).app)
        gateway = Gateway(app, dict.fromkeys(REQUEST_TYPES, self._model_routes), Keyring(self._config.tenants))
        with suppress(TimeoutError):  # In a cluster that runs, its first request should find the replicas.
            async with asyncio.timeout(FIRST_HEARTBEAT_S):
                while not all(model.any_info() for model in self._models):
                    await asyncio.sleep(POLL_S)
        with explained("ingress"):
            self.listener = Listener(gateway, self._config.http, node_ip)
        self._gateway = gateway
        self.service = IngressService(
            self._name,
            self._recent,
            self.sync.take,
            self.chat,
            memory.recall,
            switch.read,
            self.announce_stop,
            gateway.drain,
        )
        await self.listener.start()

    async def chat(self, tenant: str, body: dict[str, Any]) -> dict[str, Any]:
        """For a workflow or for memory, with where its KV is under `kv`, and the model's `context`. Raises ApiError."""
        TENANT.set(tenant)
        body = deepcopy(self._own_fields.get(body["model"], {})) | body
        own = {name: body.pop(name, None) for name in ("quoted", "is_upkeep")}
        state: dict[str, Any] = {"caller": Caller(tenant, None, frozenset({"use"})), "json": body, "own": own}
        scope = {"type": "http", "path": CHAT_PATH, "headers": [], "state": state}
        sent: list[Message] = []

        def never_disconnect() -> Awaitable[Message]:
            return asyncio.Future()

        async def keep(message: Message) -> None:
            sent.append(message)

        task = asyncio.create_task(self._model_routes(scope, never_disconnect, keep))  # For a context of its own.
        self._own_calls.add(task)
        task.add_done_callback(self._own_calls.discard)
        try:
            await task
        except OUTAGES as error:
            raise outage_error(error) from None
        reply = json.loads(sent[-1]["body"])
        if "error" in reply:
            raise ApiError(reply["error"]["code"], reply["error"]["message"])
        for served in state["call"].served:
            keys = [key.hex() for key in served.chunk_keys()]
            cache = served.info.cache
            reply["kv"] = {"node": served.node, "keys": keys, "parts": cache.num_parts}
            reply["kv"]["with_checkpoint"] = cache.has_checkpoints
        return reply | {"context": self._protocols[body["model"]].max_tokens}

    async def until_own_calls_end(self) -> None:
        """Those of `chat`, with a moment for their replies to leave."""
        while self._own_calls:
            await asyncio.wait(self._own_calls)
            await asyncio.sleep(POLL_S)

    def announce_stop(self) -> None:
        """Probes find it not ready. It still serves."""
        self._gateway.is_ready = False

    async def stop(self) -> None:
        """Returns once its requests are answered, and what it knows of them has been passed on."""
        self.announce_stop()
        await self.listener.stop()
        await self.until_own_calls_end()
        last_spans = [self._spans.close(HAND_OVER_S)] if self._spans else []
        await asyncio.gather(self.sync.hand_over(HAND_OVER_S), *last_spans)

    def _start_spans(self) -> None:
        endpoint = self._config.http.otlp_endpoint
        exporters = os.environ.get("OTEL_TRACES_EXPORTER") or "otlp"
        is_wanted = "otlp" in exporters and any(map(os.environ.get, COLLECTOR_VARIABLES))
        if endpoint or is_wanted:
            from memplane.cluster.serving.spans import Spans

            self._spans = Spans(self._name, endpoint)
            self._log.on_record = self._spans.add
