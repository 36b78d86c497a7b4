"""The Ray Serve application: ingresses, replicas for each model, the upkeep, workflow workers and their issuer."""

import math
from typing import Any, NamedTuple

from ray import serve

from memplane.actors.issuer import IssuerActor
from memplane.actors.membership import INGRESS, UPKEEP, WORKERS, model_deployment
from memplane.actors.replica import scale_with_demand
from memplane.cluster.config.schema import Config, ConfigError
from memplane.cluster.launch.deployments import (
    IngressDeployment,
    ReplicaDeployment,
    UpkeepDeployment,
    WorkerDeployment,
)
from memplane.cluster.launch.forwarding import ON_HEAD
from memplane.engine.config import ModelConfig

DRAIN_S = 120.0
_COMMON: dict[str, Any] = {
    "graceful_shutdown_timeout_s": DRAIN_S,
    "graceful_shutdown_wait_loop_s": 0.2,
    "logging_config": {"enable_access_log": False},
    "max_ongoing_requests": 8192,
}


class Hardware(NamedTuple):
    num_gpus: int
    cores: list[int]
    """Of each node that has any."""
    is_alone: bool
    """No other node can join."""


def build_application(config: Config, hardware: Hardware, num_tries: int = 1) -> serve.Application:
    """`num_tries` is for a deployment's first start. Replacements are tried without end."""
    common = _COMMON | {"max_constructor_retry_count": num_tries}
    replicas = [_replicas(index, config, hardware, common) for index in range(len(config.models))]
    # On the head, which the cluster cannot outlive anyway, so that losing any other node costs only its replicas.
    on_head = common | {"ray_actor_options": {"num_cpus": 0, "resources": ON_HEAD}}
    anywhere = common | {"ray_actor_options": {"num_cpus": 0}}
    issuer = (
        serve.deployment(IssuerActor, name="issuer", **on_head).bind(config.state_dir) if config.templates else None
    )
    upkeep = serve.deployment(UpkeepDeployment, name=UPKEEP, **on_head).bind(config)
    for_workers = anywhere if config.database else on_head  # SQLite is a file on the head.
    workers = serve.deployment(WorkerDeployment, name=WORKERS, num_replicas=config.workers, **for_workers)
    for_ingresses = anywhere if config.http.placement == "any" else on_head
    ingresses = serve.deployment(IngressDeployment, name=INGRESS, num_replicas=config.http.replicas, **for_ingresses)
    is_forwarded = config.http.is_everywhere and not hardware.is_alone
    return ingresses.bind(config, workers.bind(config, issuer), is_forwarded, upkeep, replicas)


def _replicas(index: int, config: Config, hardware: Hardware, common: dict[str, Any]) -> serve.Application:
    num_gpus = hardware.num_gpus
    model, total = config.models[index], sum(each.replicas.min * _num_workers(each) for each in config.models)
    gpus: float = _num_workers(model) if num_gpus else 0
    if total > num_gpus > 0:
        if any(_num_workers(each) > 1 for each in config.models):
            raise ConfigError(
                f"The replicas need {total} GPUs, and there are {num_gpus}. Lower `replicas`, or add GPUs."
            )
        gpus = math.floor(100 / math.ceil(total / num_gpus)) / 100
        model = model.model_copy(update={"engine_args": {"gpu_memory_utilization": 0.85 * gpus} | model.engine_args})
    # Claiming its share of a node spreads the replicas, and makes Ray's autoscaler add a node for one more.
    cores = min(hardware.cores, default=1) / math.ceil(total / max(len(hardware.cores), 1))
    cpus = (
        min(int(cores) * _num_workers(model), *hardware.cores)
        if cores >= 1 and hardware.cores
        else int(100 * cores) / 100
    )
    count = model.replicas
    scaling: dict[str, Any] = {"num_replicas": count.min}
    if count.max > count.min:
        target = 32 if num_gpus else 4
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
        name=model_deployment(index),
        ray_actor_options={"num_cpus": 0 if num_gpus or hardware.is_alone else cpus, "num_gpus": gpus},
        **scaling,
        **common,
    ).bind(config, model, None if num_gpus else max(1, int(cores)), hardware.is_alone)


def _num_workers(model: ModelConfig) -> int:
    sizes = (model.engine_args.get(key) for key in ("tensor_parallel_size", "pipeline_parallel_size"))
    return math.prod(size for size in sizes if isinstance(size, int) and size > 0)
