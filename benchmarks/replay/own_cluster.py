"""The configuration of a cluster that a replay starts for itself."""

import secrets
from pathlib import Path

from memplane.benchmarks.reuse import CPU_MODEL
from memplane.cluster.config.schema import Config
from memplane.cluster.launch.preflight import free_port
from memplane.engine.config import default_model


def default_config(model: str | None, num_replicas: int, disk: Path | None, *, on_gpu: bool) -> Config:
    disks = [{"path": disk, "capacity": "64GiB" if on_gpu else "8GiB"}] if disk else []
    models = [default_model(model or (None if on_gpu else CPU_MODEL), num_replicas, on_gpu=on_gpu)]
    return Config.model_validate({"models": models, "pool": {"dram": "6GiB" if on_gpu else "1GiB", "disks": disks}})


def for_replay(given: Config, state_dir: Path, *, is_spread: bool) -> tuple[Config, str]:
    """Its models, pool and ingresses, with none of its state. Returns a new key too, which other nodes need."""
    http = given.http.model_copy(update={"host": "0.0.0.0" if is_spread else "127.0.0.1", "port": free_port()})
    key = secrets.token_hex(16)
    keys = [{"name": "bench", "secret": key, "roles": ["use", "curate"]}]
    pool = given.pool.model_copy(update={"quotas": {}})
    document = {"http": http, "state_dir": state_dir, "models": given.models, "pool": pool}
    return Config.model_validate(document | {"tenants": {"bench": {"keys": keys}}}), key
