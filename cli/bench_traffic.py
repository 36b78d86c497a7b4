"""`memplane bench`, for agents' traffic on whole clusters."""

import os
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from memplane.benchmarks import namespaces
from memplane.benchmarks.model_files import token_counter
from memplane.benchmarks.replay import correction, load, own_cluster
from memplane.benchmarks.replay.endpoint import Endpoint, discover
from memplane.benchmarks.replay.report import Pace, Replay
from memplane.benchmarks.replay.source import Source
from memplane.cli.bench_nodes import ray_address
from memplane.cli.bench_report import benchmarking, report
from memplane.cli.output import CommandError, progress
from memplane.cli.up import cluster
from memplane.cluster.config.file import load_config
from memplane.cluster.launch.environment import prepare_process
from memplane.engine.config import count_gpus
from memplane.engine.download import model_folder


class Target(NamedTuple):
    url: str | None
    config: Path | None
    model: str | None
    address: str | None
    context: int | None


def bench_replay(json_file: Path | None, target: Target, trace: str, sessions: int, turns: int, pace: Pace) -> None:
    if target.config and (target.url or target.model):
        raise CommandError("--config names the models of a new cluster. Leave out --url and --model, or --config.")
    with benchmarking(json_file):
        replay = Replay(Source(trace, sessions, turns or None), pace, progress)
        server = _replay_at_url(replay, target, target.url) if target.url else _replay_on_own_cluster(replay, target)
        report(replay.result(server), json_file)


def _replay_at_url(replay: Replay, target: Target, url: str) -> str:
    if not (key := os.environ.get("MEMPLANE_API_KEY", "").strip()).isprintable():
        raise CommandError("The key holds a line break or a control character. Set MEMPLANE_API_KEY again.")
    url = url.strip().rstrip("/").removesuffix("/chat/completions").removesuffix("/v1")
    endpoint = discover(Endpoint((url,), target.model or "", key, target.context))
    if target.address:
        prepare_process(own_cluster=False)
        from memplane.benchmarks.replay.generators import generate_everywhere
        from memplane.cluster.launch.launcher import visited_ray

        with visited_ray(target.address):
            replay.run(endpoint, None, generate_everywhere)
    else:
        replay.run(endpoint, None)
    return f"the server at {url.rpartition('@')[2]}, whose hardware may not be this machine's"


def _replay_on_own_cluster(replay: Replay, target: Target) -> str:
    is_spread = bool(target.address) or namespaces.is_inside()
    prepare_process(own_cluster=not is_spread)
    from memplane.benchmarks.replay import generators
    from memplane.cluster.launch.launcher import joined_ray

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="memplane-bench-")))
        if target.config:
            given = load_config(target.config)
        elif target.address:  # Nothing is known of its disks.
            with joined_ray(target.address):
                num_replicas = max(generators.num_workers(), 1)
                given = own_cluster.default_config(target.model, num_replicas, None, on_gpu=generators.has_gpus())
        else:
            given = own_cluster.default_config(target.model, 2, folder / "kv", on_gpu=count_gpus() > 0)
        config, key = own_cluster.for_replay(given, folder / "state", is_spread=is_spread)
        model_folder(config.memory.embedding_model)
        model = config.models[0]
        count = token_counter(model.name)
        address = stack.enter_context(ray_address(target.address, config.pool.dram, config.pool.disks))
        with cluster(config, address):
            url = f"http://{generators.own_address()}:{config.http.port}" if address else config.http.url
            size = model.engine_args.get("block_size", 64 if generators.has_gpus() else 32)
            endpoint = discover(Endpoint((url,), model.alias[0], key, target.context, int(str(size))))
            replay.run(endpoint, count, generators.generate_everywhere if address else load.generate)
            progress("Correcting a capsule")
            replay.figures |= correction.measure(endpoint, model.name)
            nodes = generators.describe_nodes()
        if config.pool.disks:
            with cluster(config, address):
                discover(endpoint)
                replay.come_back("restart")
    disks = f" and {len(config.pool.disks)} disk(s)" * bool(config.pool.disks)
    return (
        f"memplane, with {model.min_replicas} replica(s) on {nodes}, and {config.pool.dram.human_readable()} of "
        f"pool{disks} for each node"
    )
