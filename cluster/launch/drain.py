"""Readies this node for its end: the hook that Kubernetes runs before it stops a pod.

    POD_IP=ADDRESS python -m memplane.cluster.launch.drain SECONDS

A worker's replicas move to other nodes, and then its DRAM is written to its disks. The head has nowhere to move to,
and waits for the requests that are running.
"""

import asyncio
import os
import sys
import time
from contextlib import suppress

import ray
from ray import serve
from ray.core.generated.autoscaler_pb2 import DrainNodeReason
from ray.exceptions import RayError
from ray.serve.context import _get_global_client
from ray.serve.exceptions import RayServeException

from memplane.actors.membership import APP_NAME, MODEL_PREFIX, running_now
from memplane.actors.names import NAMESPACE
from memplane.actors.shard import RayShardDirectory
from memplane.cluster.launch.application import DRAIN_S
from memplane.cluster.launch.forwarding import HEAD
from memplane.engine.channel.server import ReplicaService
from memplane.kvpool.client import Shards

FLUSH_SHARE = 0.2  # Of the time, at its end.
POLL_S = 1.0


async def drain(time_s: float) -> None:
    node = ray.get_runtime_context().get_node_id()
    deadline_s = time.time() + (1 - FLUSH_SHARE) * time_s
    if any(each["NodeID"] == node and HEAD in each["Resources"] for each in ray.nodes()):
        with suppress(TimeoutError, RayError, RayServeException):
            await asyncio.wait_for(_await_idle_engines(), min(time_s, DRAIN_S))
        return
    # Serve stops a replica once its successor runs, or in time for its streams to end by this deadline.
    gcs = ray._private.worker.global_worker.gcs_client
    gcs.drain_node(node, DrainNodeReason.DRAIN_NODE_REASON_PREEMPTION, "Its pod is ending.", int(1000 * deadline_s))
    with suppress(TimeoutError, RayError, RayServeException):
        await asyncio.wait_for(_await_departures(node), deadline_s - time.time())
    with suppress(ConnectionError):  # It has no shard.
        await Shards(RayShardDirectory()).flush(node)


async def _await_departures(node: str) -> None:
    while client := _get_global_client(raise_if_no_controller_running=False):
        details = await client._controller.get_serve_instance_details.remote()
        deployments = (each for app in details["applications"].values() for each in app["deployments"].values())
        if all(replica.get("node_id") != node for each in deployments for replica in each["replicas"]):
            return
        await asyncio.sleep(POLL_S)


async def _await_idle_engines() -> None:
    application = serve.status().applications.get(APP_NAME)
    for name in (name for name in (application.deployments if application else ()) if name.startswith(MODEL_PREFIX)):
        members = await running_now(name)
        while True:
            replicas = await members.ask_all(lambda each: each.call(ReplicaService.describe), 5 * POLL_S)
            if not any(replica["running"] for replica in replicas.values()):
                break
            await asyncio.sleep(POLL_S)


if __name__ == "__main__":
    ray.init("auto", namespace=NAMESPACE, log_to_driver=False, _node_ip_address=os.environ["POD_IP"])
    asyncio.run(drain(float(sys.argv[1])))
