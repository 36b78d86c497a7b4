"""What Ray Serve runs: thin wrappers that start a server, and tell it where the others are.

The launcher imports this file too, so what is slow to import waits for a constructor.
"""

import asyncio
from typing import Any

import ray
from ray import serve

from memplane.actors import membership
from memplane.actors.bind_addresses import listen_on_node_address
from memplane.actors.headless_shards import HeadlessShards
from memplane.actors.json_logs import keep_serves_log_open, log_as_json
from memplane.actors.membership import SocketReplica
from memplane.actors.mounted_secret import load_secret
from memplane.actors.quick_start import long_lived_objects
from memplane.actors.replica import Replica, source_of
from memplane.actors.shard import RayShardDirectory
from memplane.actors.start_errors import explained
from memplane.actors.worker import WorkflowWorker
from memplane.actors.worker_handle import WorkerHandle
from memplane.cluster.config.schema import Config
from memplane.cluster.http import forwarder
from memplane.cluster.launch.forwarding import ensure_head_forwarder, keep_head_forwarder, start_forwarder
from memplane.cluster.peers import Peers
from memplane.engine import gpus
from memplane.engine.config import ModelConfig
from memplane.kvpool.client import Shards
from memplane.wire import metrics
from memplane.wire.open_files import allow_many_sockets

NOTICE_S = 1.0  # For forwarders to hear that an ingress is leaving.
NEW_MODEL_S = 1800


def _own_name() -> str:
    return serve.get_replica_context().replica_id.unique_id


def _find_peers_of_upkeep(config: Config) -> Peers:
    ingresses, upkeep = membership.follow(membership.INGRESS, membership.UPKEEP)
    replicas = [membership.follow_model(index) for index in range(len(config.models))]
    return Peers(replicas, Shards(RayShardDirectory()), ingresses, upkeep)


def _find_peers_of_ingress(config: Config) -> Peers:
    ingresses, upkeep = membership.follow(membership.INGRESS, membership.UPKEEP)
    replicas = [membership.follow_model(index, source_of(model)) for index, model in enumerate(config.models)]
    return Peers(replicas, HeadlessShards(RayShardDirectory(), replicas), ingresses, upkeep)


async def _await_new_models(config: Config) -> None:
    """After an upgrade that changes a model, the old ingresses serve until a replica of the new one runs."""
    async with asyncio.timeout(NEW_MODEL_S):
        for index, model in enumerate(config.models):
            while await membership.runs_only_another_model(index, source_of(model)):
                await asyncio.sleep(1)


class IngressDeployment(SocketReplica):
    async def __init__(self, config: Config, worker: Any, is_forwarded: bool, *started_with_it: Any) -> None:  # type: ignore[misc]
        log_as_json()
        keep_serves_log_open()
        load_secret()
        gpus.hide()  # A CUDA context here would take memory while an engine measures it.
        if is_forwarded:
            ensure_head_forwarder(config.http)
            self._head_forwarder = asyncio.create_task(keep_head_forwarder(config.http))
        with long_lived_objects():
            from memplane.cluster.http.ingress import Ingress

            await _await_new_models(config)
            ingress = Ingress(_own_name(), config, _find_peers_of_ingress(config), WorkerHandle(worker))
            await ingress.start(ray.util.get_node_ip_address() if is_forwarded else None)
        await self.listen(lambda _: ingress.service)
        self.http_port = ingress.listener.forwarding_port
        self._is_on_worker = config.http.placement == "any"
        self._ingress = ingress

    async def __del__(self) -> None:
        """Serve awaits this as it retires the replica."""
        if hasattr(self, "_ingress"):
            if self.http_port:
                self._head_forwarder.cancel()
                if self._is_on_worker:  # It may be the last that answers there.
                    self._ingress.announce_stop()
                await asyncio.sleep(forwarder.NOTICE_S if self._is_on_worker else NOTICE_S)
            await self._ingress.stop()


class ReplicaDeployment(Replica):
    async def __init__(self, config: Config, model: ModelConfig, num_cores: int | None, is_alone: bool) -> None:  # type: ignore[misc]
        load_secret()
        await super().__init__(model, config.pool, num_cores, is_alone)
        self._forwarder = start_forwarder(config.http) if config.http.is_everywhere and not is_alone else None

    async def __del__(self) -> None:
        own = getattr(self, "_forwarder", None)
        await asyncio.gather(super().__del__(), *([own.drain()] if own else []))


class UpkeepDeployment(SocketReplica):
    async def __init__(self, config: Config) -> None:  # type: ignore[misc]
        log_as_json()
        load_secret()
        allow_many_sockets()
        with long_lived_objects():
            from memplane.cluster.upkeep.service import Upkeep
            from memplane.storage.database import open_database

        with explained("memory"):
            database = await asyncio.to_thread(open_database, config.database_target, config.connections_each)
        upkeep = Upkeep(_own_name(), config, database, _find_peers_of_upkeep(config))
        await self.listen(lambda _: upkeep)


class WorkerDeployment(WorkflowWorker):
    async def __init__(self, config: Config, issuer: Any) -> None:  # type: ignore[misc]
        """With no template there is nothing to sign or judge, and so no `issuer` and no oracle."""
        from memplane.actors.issuer import RemoteIssuer
        from memplane.actors.oracle import RemoteOracle

        listen_on_node_address()
        log_as_json()
        load_secret()
        oracle: Any = RemoteOracle(config) if config.templates else None

        with long_lived_objects():
            from memplane.cluster.serving.workflows import workflow_service  # While the oracle starts.

        with explained("workflows"):
            if oracle:
                await oracle.start()
            (ingresses,) = membership.follow(membership.INGRESS)
            node = ray.get_runtime_context().get_node_id()
            shards = Shards(RayShardDirectory())
            super().__init__(workflow_service(config, RemoteIssuer(issuer), oracle, ingresses, shards, node))

    async def metrics(self) -> list[metrics.MetricFamily]:
        return metrics.collect("memplane_", {"process": _own_name()})

    async def __del__(self) -> None:
        if hasattr(self, "_service"):
            await self.close()
