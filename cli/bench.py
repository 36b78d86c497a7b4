"""`memplane bench`, for the pool and the router."""

import os
import tempfile
from contextlib import ExitStack
from pathlib import Path

from memplane.benchmarks import namespaces
from memplane.benchmarks.result import Result, bars
from memplane.cli.bench_nodes import namespace_nodes, need_nodes, ray_address
from memplane.cli.bench_report import benchmarking, report
from memplane.cli.output import CommandError, progress
from memplane.cli.up import cluster
from memplane.cluster.launch.environment import prepare_process
from memplane.engine.download import model_folder
from memplane.memory.config import DEFAULT_EMBEDDING_MODEL, MemoryConfig


def bench_reuse(
    json_file: Path | None, model: str | None, prompts_file: Path | None, rounds: int, address: str | None
) -> None:
    from memplane.benchmarks import reuse

    with benchmarking(json_file), tempfile.TemporaryDirectory(prefix="memplane-bench-") as state_dir:
        config = reuse.cluster_config(model, Path(state_dir))
        prompts = reuse.cut_prompts(config, prompts_file, rounds)
        with ray_address(address, config.pool.dram) as address, cluster(config, address):
            report(reuse.measure(config, prompts, progress, is_local=address is None), json_file)


def bench_transfer(json_file: Path | None, rounds: int, address: str | None) -> None:
    with benchmarking(json_file):
        need_nodes(address)
        prepare_process(own_cluster=False)
        from memplane.benchmarks import transfer
        from memplane.cluster.launch.launcher import joined_ray

        with ray_address(address, transfer.STORE_BYTES) as address, joined_ray(str(address)):
            report(transfer.measure(rounds, progress), json_file)


def bench_routing(json_file: Path | None, trace: Path | None, model: str | None, address: str | None) -> None:
    from memplane.benchmarks import live_routing, reuse, routing, traces

    with benchmarking(json_file):
        paths = {"trace": trace} if trace else traces.published_traces()
        requests = live_routing.excerpt(traces.read_trace(next(iter(paths.values()))))
        model = model or reuse.CPU_MODEL
        model_folder(model)
        need_nodes(address)
        with tempfile.TemporaryDirectory(prefix="memplane-bench-") as state_dir:
            config = reuse.cluster_config(model, Path(state_dir))
            config.models[0].engine_args.update(live_routing.ENGINE_ARGS)
            with ray_address(address, config.pool.dram) as address, cluster(config, address):
                rates, live = routing.check_live(config.http.url, requests, progress)
        report(routing.measure(paths, rates, live, progress), json_file)


def bench_policy(json_file: Path | None, trace: Path | None, capacity: int | None, dram_blocks: int | None) -> None:
    from memplane.benchmarks import policy

    with benchmarking(json_file):
        report(policy.measure(trace, capacity, dram_blocks, progress), json_file)


def bench_tiers(json_file: Path | None, folder: Path, model: str | None, prompts: Path | None, rounds: int) -> None:
    from memplane.benchmarks import tiers

    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise CommandError(f"{folder} is not a writable folder. Give --folder one on the disk to be measured.")
    with benchmarking(json_file), tempfile.TemporaryDirectory(prefix="memplane-bench-", dir=folder) as scratch:
        report(tiers.measure(Path(scratch).absolute(), model, prompts, rounds, cluster, progress), json_file)


def bench_codec(json_file: Path | None, model: str | None, prompts: Path | None, rounds: int) -> None:
    from memplane.benchmarks import codec

    with benchmarking(json_file):
        report(codec.measure(model, prompts, rounds, progress), json_file)


def bench_memory(
    json_file: Path | None, model: str | None, rounds: int, encoder: str | None, *, only_recall: bool
) -> None:
    from memplane.benchmarks.data import BenchmarkError
    from memplane.benchmarks.memory import recall
    from memplane.memory.recall.embedder import SentenceEncoder

    with benchmarking(json_file), tempfile.TemporaryDirectory(prefix="memplane-bench-") as folder, ExitStack() as stack:
        questions = recall.load_questions()
        try:
            manuals = recall.find_manuals(questions)
        except BenchmarkError as error:
            if only_recall:
                raise
            progress(f"Leaving out recall: {error}")
            manuals = []
        settings = MemoryConfig(embedding_model=encoder or DEFAULT_EMBEDDING_MODEL)
        model_folder(settings.embedding_model)
        embedder = SentenceEncoder(settings.embedding_model)
        found = recall.measure(questions, manuals, embedder, Path(folder), progress) if manuals else None
        if found and only_recall:
            return report(found, json_file)
        from memplane.benchmarks.memory import report as memory

        config = memory.cluster_config(model, Path(folder), 2 if namespaces.is_inside() else 1)
        config = config.model_copy(update={"memory": settings})
        nodes = None
        if namespaces.is_inside():
            nodes = stack.enter_context(namespace_nodes(config.pool.dram, config.pool.disks))
        stack.enter_context(cluster(config, nodes.address if nodes else None))
        result = memory.measure(config, nodes, rounds, progress)
        if found:
            result.figures |= found.figures
            result.method += f" {found.method}"
        report(result, json_file)


def bench_directives(json_file: Path | None, model: str | None, rounds: int) -> None:
    from memplane.benchmarks.directives import conversations
    from memplane.benchmarks.directives import report as directives

    with benchmarking(json_file), tempfile.TemporaryDirectory(prefix="memplane-bench-") as folder:
        chats = conversations.load()
        config = directives.cluster_config(model, Path(folder))
        with cluster(config, None):
            report(directives.measure(config, chats, rounds, progress), json_file)


def bench_oda(json_file: Path | None, model: str | None, prompts: Path | None, head: Path | None) -> None:
    prepare_process(own_cluster=False)
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    from memplane.benchmarks.on_demand import report as on_demand

    if head and not os.access(head if head.exists() else head.parent, os.R_OK if head.exists() else os.W_OK):
        raise CommandError(f"{head} can be neither read nor made. Give --head a file in a writable folder.")
    with benchmarking(json_file), tempfile.TemporaryDirectory(prefix="memplane-bench-") as folder:
        report(on_demand.measure(model, prompts, head or Path(folder, "head.safetensors"), progress), json_file)


def bench_longdoc(json_file: Path | None, model: str | None, prompts: Path | None) -> None:
    from memplane.benchmarks import longdoc

    with benchmarking(json_file), tempfile.TemporaryDirectory(prefix="memplane-bench-") as folder:
        report(longdoc.measure(Path(folder), model, prompts, cluster, progress), json_file)


def bench_scale(json_file: Path | None) -> None:
    from memplane.benchmarks.scale import report as scale

    with benchmarking(json_file), tempfile.TemporaryDirectory(prefix="memplane-bench-") as folder:
        report(scale.measure(Path(folder, "index"), progress), json_file)


def bench_kernels(json_file: Path | None) -> None:
    from memplane.benchmarks import kernels

    with benchmarking(json_file):
        rows = kernels.measure(progress)
        shares = {row.name: row.share for row in rows}
        draw = bars(shares, "Share of a plain copy's bandwidth")
        report(Result("kernels", kernels.method(), kernels.figures(rows), draw), json_file)
