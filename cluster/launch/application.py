"""The Ray Serve application: an ingress, workflow workers, their issuer, and replicas for each model."""

import math
from typing import Any, NamedTuple

from ray import serve
from ray.serve.config import RequestRouterConfig

from memplane.actors.issuer import IssuerActor
from memplane.actors.replica import Replica
from memplane.cluster.config.schema import Config, ConfigError
from memplane.cluster.launch.ingress import Ingress
from memplane.cluster.launch.worker import Worker
from memplane.cluster.routing.serve_handle import NamedReplica
from memplane.engine.config import ModelConfig

APP_NAME = "memplane"
WORKER_NAME = "workflows"
DRAIN_S = 120.0
MAX_REQUESTS_PER_REPLICA = 1 << 16  # Our own queue holds them back long before.
MAX_REQUESTS_PER_INGRESS = 8192
_COMMON: dict[str, Any] = {
    "graceful_shutdown_timeout_s": DRAIN_S,
    "graceful_shutdown_wait_loop_s": 0.2,
    "logging_config": {"enable_access_log": False},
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
    on_head = {"num_cpus": 0, "resources": {"node:__internal_head__": 0.001}}
    plain = common | {"max_ongoing_requests": MAX_REQUESTS_PER_INGRESS, "ray_actor_options": on_head}
    issuer = serve.deployment(IssuerActor, name="issuer", **plain).bind(config.state_dir) if config.templates else None
    anywhere = {"ray_actor_options": {"num_cpus": 0}} if config.database else {}  # SQLite is a file on the head.
    workers = serve.deployment(Worker, name=WORKER_NAME, num_replicas=config.workers, **plain | anywhere)
    return serve.deployment(Ingress, name="ingress", num_replicas=config.http.replicas, **plain).bind(
        config, replicas, workers.bind(config, issuer)
    )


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
            }
        }
    return serve.deployment(
        Replica,
        name=f"model-{index}",
        max_ongoing_requests=MAX_REQUESTS_PER_REPLICA,
        ray_actor_options={"num_cpus": 0 if num_gpus or hardware.is_alone else cpus, "num_gpus": gpus},
        request_router_config=RequestRouterConfig(request_router_class=NamedReplica),
        **scaling,
        **common,
    ).bind(model, config.pool, None if num_gpus else max(1, int(cores)), hardware.is_alone)


def _num_workers(model: ModelConfig) -> int:
    sizes = (model.engine_args.get(key) for key in ("tensor_parallel_size", "pipeline_parallel_size"))
    return math.prod(size for size in sizes if isinstance(size, int) and size > 0)
