"""The Ray Serve application: ingresses, replicas for each model, the upkeep, workflow workers and their issuer."""

import math
from typing import Any, NamedTuple

from ray import serve

from memplane.actors.issuer import IssuerActor
from memplane.actors.membership import INGRESS, PREFILL_SUFFIX, UPKEEP, WORKERS, model_deployment
from memplane.actors.replica import scale_with_demand
from memplane.cluster.config.schema import Config
from memplane.cluster.launch.deployments import (
    IngressDeployment,
    ReplicaDeployment,
    UpkeepDeployment,
    WorkerDeployment,
)
from memplane.cluster.launch.forwarding import OFF_HEAD, ON_HEAD
from memplane.cluster.launch.gpu_shares import GpuShare, share_gpus
from memplane.engine.config import ReplicaRange

DRAIN_S = 120.0
_COMMON: dict[str, Any] = {
    "graceful_shutdown_timeout_s": DRAIN_S,
    "graceful_shutdown_wait_loop_s": 0.2,
    "logging_config": {"enable_access_log": False},
    "max_ongoing_requests": 8192,
}
_SURGE = {"max_surge_percent": 1}  # In an upgrade, one more starts before an old one stops.


class Hardware(NamedTuple):
    gpus: list[int]
    cores: list[int]
    """Both, of each node that has any."""
    is_alone: bool
    """No other node can join."""


def build_application(config: Config, hardware: Hardware, num_tries: int = 1) -> serve.Application:
    """`num_tries` is for a deployment's first start. Replacements are tried without end."""
    common = _COMMON | {"max_constructor_retry_count": num_tries}
    shares = share_gpus(config.models, hardware.gpus)
    replicas = []
    for index, share in enumerate(shares):
        name = model_deployment(index)
        replicas.append(_replicas(name, share.model.replicas, share, config, hardware, common))
        if count := share.model.replicas.prefill:
            replicas.append(_replicas(name + PREFILL_SUFFIX, count, share, config, hardware, common))
    # On the head, so that losing any other node costs only its replicas.
    on_head = common | {"ray_actor_options": {"num_cpus": 0, "resources": ON_HEAD}}
    issuer = (
        serve.deployment(IssuerActor, name="issuer", **on_head).bind(config.state_dir) if config.templates else None
    )
    upkeep = serve.deployment(UpkeepDeployment, name=UPKEEP, **on_head).bind(config)
    if config.http.placement == "any" and not hardware.is_alone:
        off_head = common | {"ray_actor_options": {"num_cpus": 0, "label_selector": OFF_HEAD}}
        for_workers = off_head | _SURGE
        for_ingresses = off_head | _spread(config.http.replicas, hardware)
    else:
        # SQLite is a file on the head.
        for_workers = common | _SURGE | {"ray_actor_options": {"num_cpus": 0}} if config.database else on_head
        for_ingresses = on_head | _SURGE
    workers = serve.deployment(WorkerDeployment, name=WORKERS, num_replicas=config.workers, **for_workers)
    ingresses = serve.deployment(IngressDeployment, name=INGRESS, num_replicas=config.http.replicas, **for_ingresses)
    is_forwarded = config.http.is_everywhere and not hardware.is_alone
    return ingresses.bind(config, workers.bind(config, issuer), is_forwarded, upkeep, replicas)


def _spread(num_ingresses: int, hardware: Hardware) -> dict[str, int]:
    """They claim no core, so Ray would otherwise be free to put them all on one node."""
    num_nodes = len(hardware.cores)
    if num_ingresses == 1 or num_nodes <= 1:
        return _SURGE
    return {"max_replicas_per_node": math.ceil(num_ingresses / num_nodes)}


def _replicas(
    name: str, count: ReplicaRange, share: GpuShare, config: Config, hardware: Hardware, common: dict[str, Any]
) -> serve.Application:
    model, gpus = share
    total = sum(each.min_replicas * each.num_workers for each in config.models)
    # Claiming its share of a node spreads the replicas, and makes Ray's autoscaler add a node for one more.
    cores = min(hardware.cores, default=1) / math.ceil(total / max(len(hardware.cores), 1))
    cpus = (
        min(int(cores) * model.num_workers, *hardware.cores)
        if cores >= 1 and hardware.cores
        else int(100 * cores) / 100
    )
    scaling: dict[str, Any] = {"num_replicas": count.min}
    if count.max > count.min:
        target = 32 if gpus else 4
        scaling = {
            "autoscaling_config": {
                "min_replicas": count.min,
                "max_replicas": count.max,
                "target_ongoing_requests": target,
                "policy": {"policy_function": scale_with_demand},
            }
        }
    return serve.deployment(
        ReplicaDeployment,
        name=name,
        ray_actor_options={"num_cpus": 0 if gpus or hardware.is_alone else cpus, "num_gpus": gpus},
        **scaling,
        **common,
    ).bind(config, model, None if gpus else max(1, int(cores)), hardware.is_alone)
