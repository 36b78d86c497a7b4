"""`memplane bench`."""

import os
import tempfile
from pathlib import Path

from memplane.benchmarks.data import BenchmarkError
from memplane.benchmarks.result import Result
from memplane.cli.output import CommandError, print_table, progress
from memplane.cli.up import cluster, explaining_errors


def bench_reuse(json_file: Path | None, model: str | None, prompts_file: Path | None, rounds: int) -> None:
    from memplane.benchmarks import reuse

    _check_writable(json_file)
    try:
        with explaining_errors(), tempfile.TemporaryDirectory(prefix="memplane-bench-") as state_dir:
            config = reuse.cluster_config(model, Path(state_dir))
            prompts = reuse.cut_prompts(config, prompts_file, rounds)
            with cluster(config):
                result = reuse.measure(config, prompts, progress)
                _report(result, json_file)
    except BenchmarkError as error:
        raise CommandError(str(error)) from None


def _check_writable(json_file: Path | None) -> None:
    folder = json_file.parent if json_file else Path.cwd()
    if not os.access(folder, os.W_OK) or (json_file and json_file.is_dir()):
        raise CommandError(
            f"The results cannot be written to {json_file or folder}. Give --json a file in a writable folder."
        )


def _report(result: Result, json_file: Path | None) -> None:
    print_table(("Figure", "Value"), [(name, f"{value:.4g}") for name, value in result.figures.items()])
    print(f"\nHardware: {result.hardware}\nMethod: {result.method}")
    if json_file:
        json_file.write_text(result.to_json())
    plot_file = json_file.with_name(f"{json_file.stem}.png") if json_file else Path(f"bench-{result.name}.png")
    result.plot(plot_file)
    print(f"Plot: {plot_file}", flush=True)
