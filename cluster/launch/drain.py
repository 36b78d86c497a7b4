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

from memplane.actors.peers import NAMESPACE, find_shard
from memplane.actors.shard import flush_shard
from memplane.cluster.launch.application import APP_NAME, DRAIN_S

FLUSH_SHARE = 0.2  # Of the time, at its end.
POLL_S = 1.0


async def drain(time_s: float) -> None:
    node, deadline_s = ray.get_runtime_context().get_node_id(), time.time() + (1 - FLUSH_SHARE) * time_s
    if any(each["NodeID"] == node and "node:__internal_head__" in each["Resources"] for each in ray.nodes()):
        with suppress(TimeoutError, RayError, RayServeException):
            await asyncio.wait_for(_await_idle_engines(), min(time_s, DRAIN_S))
        return
    # Serve stops a replica once its successor runs, or in time for its streams to end by this deadline.
    gcs = ray._private.worker.global_worker.gcs_client
    gcs.drain_node(node, DrainNodeReason.DRAIN_NODE_REASON_PREEMPTION, "Its pod is ending.", int(1000 * deadline_s))
    with suppress(TimeoutError, RayError, RayServeException):
        await asyncio.wait_for(_await_departures(node), deadline_s - time.time())
    with suppress(ValueError):  # It has no shard.
        await flush_shard(find_shard(node))


async def _await_departures(node: str) -> None:
    while client := _get_global_client(raise_if_no_controller_running=False):
        details = await client._controller.get_serve_instance_details.remote()
        deployments = (each for app in details["applications"].values() for each in app["deployments"].values())
        actors = [*details["proxies"].values(), *(replica for each in deployments for replica in each["replicas"])]
        if all(actor["node_id"] != node for actor in actors):
            return
        await asyncio.sleep(POLL_S)


async def _await_idle_engines() -> None:
    application = serve.status().applications.get(APP_NAME)
    for name in (name for name in (application.deployments if application else ()) if name.startswith("model-")):
        handle = serve.get_deployment_handle(name, APP_NAME)
        while any(replica["running"] for replica in await handle.broadcast("describe").results_async()):
            await asyncio.sleep(POLL_S)


if __name__ == "__main__":
    ray.init("auto", namespace=NAMESPACE, log_to_driver=False, _node_ip_address=os.environ["POD_IP"])
    asyncio.run(drain(float(sys.argv[1])))
