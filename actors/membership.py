"""How Serve's replicas find each other: each gives Serve its address, and Serve pushes every change to the rest.

All that we use of Serve's private parts for that is here.
"""

import asyncio
import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import ray
from ray.serve._private.application_state import StatusOverview
from ray.serve._private.common import DeploymentID
from ray.serve._private.long_poll import LongPollClient, LongPollNamespace
from ray.serve.context import _get_global_client

from memplane.actors.bind_addresses import listen_on_node_address
from memplane.actors.secret import cluster_secret
from memplane.wire.connection import Connection
from memplane.wire.frames import Address
from memplane.wire.members import Member, Members
from memplane.wire.server import Server

APP_NAME = "memplane"
INGRESS = "ingress"
UPKEEP = "upkeep"
WORKERS = "workflows"
MODEL_PREFIX = "model-"
PREFILL_SUFFIX = "-prefill"


def model_deployment(index: int) -> str:
    return f"{MODEL_PREFIX}{index}"


def follow(*deployments: str) -> list[Members]:
    """Call on the event loop, where they are then kept up to date for as long as the process lives."""
    secret = cluster_secret()
    groups = [Members(secret) for _ in deployments]
    watch({name: partial(_update, members) for name, members in zip(deployments, groups, strict=True)})
    return groups


def follow_model(index: int, source: str | None = None) -> Members:
    """As `follow`, for a model's replicas of both roles.

    In an upgrade, that place in the list may hold two models. `source` leaves out the one that has other tokens.
    """
    members = Members(cluster_secret())
    by_deployment: dict[str, list[Any]] = {}

    def update(deployment: str, replicas: list[Any]) -> None:
        by_deployment[deployment] = [each for each in replicas if source in (None, each.replica_metadata["source"])]
        _update(members, [replica for some in by_deployment.values() for replica in some])

    names = model_deployment(index), model_deployment(index) + PREFILL_SUFFIX
    watch({name: partial(update, name) for name in names})
    return members


async def runs_only_another_model(index: int, source: str) -> bool:
    everyone = await _get_global_client()._controller._all_running_replicas.remote()
    replicas = everyone.get(DeploymentID(model_deployment(index), APP_NAME), [])
    return bool(replicas) and all(each.replica_metadata["source"] != source for each in replicas)


def watch(on_change: Mapping[str, Callable[[list[Any]], None]]) -> None:
    """By deployment. Each is called on this event loop, with the replicas that run."""
    listeners = {
        (LongPollNamespace.DEPLOYMENT_TARGETS, DeploymentID(name, APP_NAME)): partial(_on_targets, listener)
        for name, listener in on_change.items()
    }
    controller = _get_global_client()._controller
    LongPollClient(controller, listeners, asyncio.get_running_loop(), ray.get_runtime_context().get_worker_id())


async def running_now(deployment: str) -> Members:
    """For a caller that does not stay."""
    members = Members(cluster_secret())
    everyone = await _get_global_client()._controller._all_running_replicas.remote()
    _update(members, everyone.get(DeploymentID(deployment, APP_NAME), []))
    return members


def is_anything_running() -> bool:
    """The application's status lists no deployment while its next version is built."""
    everyone = ray.get(_get_global_client()._controller._all_running_replicas.remote())
    return any(replicas for deployment, replicas in everyone.items() if deployment.app_name == APP_NAME)


def set_control_interval(interval_s: float) -> None:
    """How long Serve's controller sleeps between its rounds. Serve itself reads that only from its environment."""

    def set_in_controller(_: object) -> None:
        for name in ("controller", "deployment_state"):  # The second spreads its health checks over the rounds.
            vars(sys.modules[f"ray.serve._private.{name}"])["CONTROL_LOOP_INTERVAL_S"] = interval_s

    _get_global_client()._controller.__ray_call__.remote(set_in_controller)


def application_status() -> StatusOverview:
    """`serve.status()` would take a twentieth of a second of CPU for each call."""
    return _get_global_client().get_serve_status(APP_NAME)


def _update(members: Members, replicas: list[Any]) -> None:
    running = {}
    for replica in replicas:
        given = replica.replica_metadata
        only_prefills = replica.replica_id.deployment_id.name.endswith(PREFILL_SUFFIX)
        member = Member(replica.node_id, Address(*given["address"]), given["http_port"], only_prefills)
        running[replica.replica_id.unique_id] = member
    members.update(running)


def _on_targets(listener: Callable[[list[Any]], None], targets: Any) -> None:
    listener(targets.running_replicas)


class SocketReplica:
    """A Serve replica that serves its callers on a socket of its own."""

    http_port: int | None = None
    source: str | None = None
    """Of a replica's model."""

    async def listen(self, accept: Callable[[Connection], object]) -> None:
        """Call from the constructor."""
        listen_on_node_address()
        self._server = await Server(cluster_secret(), accept).listen(ray.util.get_node_ip_address())

    async def record_replica_metadata(self) -> dict[str, Any]:
        """Serve calls this once, after the constructor."""
        return {"address": list(self._server.address), "http_port": self.http_port, "source": self.source}
