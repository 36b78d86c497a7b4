"""`memplane bench`."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from memplane.benchmarks.data import BenchmarkError
from memplane.benchmarks.result import Result
from memplane.cli.output import CommandError, print_table, progress
from memplane.cli.up import cluster, explaining_errors


def bench_reuse(json_file: Path | None, model: str | None, prompts_file: Path | None, rounds: int) -> None:
    from memplane.benchmarks import reuse

    with _benchmarking(json_file), tempfile.TemporaryDirectory(prefix="memplane-bench-") as state_dir:
        config = reuse.cluster_config(model, Path(state_dir))
        prompts = reuse.cut_prompts(config, prompts_file, rounds)
        with cluster(config):
            _report(reuse.measure(config, prompts, progress), json_file)


def bench_policy(json_file: Path | None, trace: Path | None, capacity: int | None, dram_blocks: int | None) -> None:
    from memplane.benchmarks import policy

    with _benchmarking(json_file):
        _report(policy.measure(trace, capacity, dram_blocks, progress), json_file)


def bench_tiers(json_file: Path | None, folder: Path, model: str | None, prompts: Path | None, rounds: int) -> None:
    from memplane.benchmarks import tiers

    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise CommandError(f"{folder} is not a writable folder. Give --folder one on the disk to be measured.")
    with _benchmarking(json_file), tempfile.TemporaryDirectory(prefix="memplane-bench-", dir=folder) as scratch:
        _report(tiers.measure(Path(scratch).absolute(), model, prompts, rounds, cluster, progress), json_file)


def bench_codec(json_file: Path | None, model: str | None, prompts: Path | None, rounds: int) -> None:
    from memplane.benchmarks import codec

    with _benchmarking(json_file):
        _report(codec.measure(model, prompts, rounds, progress), json_file)


@contextmanager
def _benchmarking(json_file: Path | None) -> Iterator[None]:
    _check_writable(json_file)
    try:
        with explaining_errors():
            yield
    except BenchmarkError as error:
        raise CommandError(str(error)) from None


def _check_writable(json_file: Path | None) -> None:
    folder = json_file.parent if json_file else Path.cwd()
    if not os.access(folder, os.W_OK) or (json_file and json_file.is_dir()):
        raise CommandError(
            f"The results cannot be written to {json_file or folder}. Give --json a file in a writable folder."
        )


def _report(result: Result, json_file: Path | None) -> None:
    print_table(
        ("Figure", "Value"),
        [(name, value if isinstance(value, int) else f"{value:.4g}") for name, value in result.figures.items()],
    )
    print(f"\nHardware: {result.hardware}\nMethod: {result.method}")
    if json_file:
        json_file.write_text(result.to_json())
    plot_file = json_file.with_name(f"{json_file.stem}.png") if json_file else Path(f"bench-{result.name}.png")
    result.plot(plot_file)
    print(f"Plot: {plot_file}", flush=True)
