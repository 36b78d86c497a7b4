"""What every `memplane bench` command does before and after it measures."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from memplane.benchmarks.data import BenchmarkError
from memplane.benchmarks.result import Result
from memplane.cli.output import CommandError, print_table, printable
from memplane.cli.up import explaining_errors

_BESIDE = (".png", ".html", ".parquet")


@contextmanager
def benchmarking(json_file: Path | None) -> Iterator[None]:
    _check_writable(json_file)
    try:
        with explaining_errors():
            yield
    except BenchmarkError as error:
        raise CommandError(str(error)) from None


def _check_writable(json_file: Path | None) -> None:
    folder = json_file.parent if json_file else Path.cwd()
    if not os.access(folder, os.W_OK) or (json_file and (json_file.is_dir() or json_file.suffix in _BESIDE)):
        raise CommandError(
            f"The results cannot be written to {json_file or folder}. Give --json a .json file in a writable folder."
        )


def report(result: Result, json_file: Path | None) -> None:
    print_table(("Figure", "Value"), result.table())
    print(f"\nHardware: {result.hardware}\nMethod: {printable(result.method)}")
    if json_file:
        json_file.write_text(result.to_json())
    plot_file = json_file.with_name(f"{json_file.stem}.png") if json_file else Path(f"bench-{result.name}.png")
    result.plot(plot_file)
    print(f"Plot: {plot_file}", flush=True)
    if result.requests:
        from memplane.benchmarks import pages

        table = plot_file.with_suffix(".parquet")
        pages.write_parquet(result, table)
        page = plot_file.with_suffix(".html")
        pages.write_html(result, page)
        print(f"Requests: {table}\nReport: {page}", flush=True)
