"""Where forwarders run: in each replica, and in an actor on the head that outlives an upgrade of the ingresses."""

import asyncio
from contextlib import suppress

import ray

from memplane.actors import membership
from memplane.actors.names import NAMESPACE
from memplane.cluster.config.schema import HttpConfig
from memplane.cluster.http.forwarder import Forwarder

HEAD = "node:__internal_head__"
ON_HEAD = {HEAD: 0.001}
OFF_HEAD = {"memplane/node": "!head"}  # Ray has no label of its own for the head. The chart gives it this one.
CHECK_S = 15.0
_NAME = "forwarder"


def start_forwarder(http: HttpConfig) -> Forwarder:
    (ingresses,) = membership.follow(membership.INGRESS)
    return Forwarder(http, ray.get_runtime_context().get_node_id(), ingresses)


class ForwarderActor:
    def __init__(self) -> None:
        self._forwarders: dict[tuple[str, int], Forwarder] = {}

    async def serve(self, http: HttpConfig) -> None:
        if (http.host, http.port) not in self._forwarders:
            self._forwarders[http.host, http.port] = start_forwarder(http)


def ensure_head_forwarder(http: HttpConfig) -> None:
    placement = {"lifetime": "detached", "num_cpus": 0, "resources": ON_HEAD}
    actor = ray.remote(ForwarderActor).options(name=_NAME, namespace=NAMESPACE, get_if_exists=True, **placement)
    actor.remote().serve.remote(http)


async def keep_head_forwarder(http: HttpConfig) -> None:
    while True:
        await asyncio.sleep(CHECK_S)
        with suppress(ray.exceptions.RayError):
            await asyncio.to_thread(ensure_head_forwarder, http)


def stop_head_forwarder() -> None:
    with suppress(ValueError):
        ray.kill(ray.get_actor(_NAME, NAMESPACE))
