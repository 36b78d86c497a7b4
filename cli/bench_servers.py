"""`memplane bench`, beside other servers. Each server runs as a child process, and this one only sends the load."""

import signal
import tempfile
from pathlib import Path

from memplane.cli.bench_nodes import need_nodes
from memplane.cli.bench_report import benchmarking, report
from memplane.cli.output import CommandError, progress
from memplane.engine.download import model_folder


def bench_overhead(json_file: Path | None, num_replicas: int) -> None:
    from memplane.benchmarks.overhead.report import measure

    _stop_servers_on_signals()
    with benchmarking(json_file), tempfile.TemporaryDirectory(prefix="memplane-bench-") as folder:
        report(measure(Path(folder), num_replicas, progress), json_file)


def bench_demo(json_file: Path | None, model: str | None) -> None:
    from memplane.benchmarks.demo import measure
    from memplane.cli.demo import demo_model

    _stop_servers_on_signals()
    with benchmarking(json_file):
        report(measure(demo_model(model), progress), json_file)


def bench_isolation(json_file: Path | None) -> None:
    from memplane.benchmarks.isolation.report import measure

    _stop_servers_on_signals()
    with benchmarking(json_file), tempfile.TemporaryDirectory(prefix="memplane-bench-") as folder:
        report(measure(Path(folder), progress), json_file)


def bench_fleet(json_file: Path | None, only: str | None) -> None:
    from memplane.benchmarks.fleet.report import PARTS, measure
    from memplane.benchmarks.reuse import CPU_MODEL

    parts = list(dict.fromkeys(name.strip().lower() for name in only.split(","))) if only else list(PARTS)
    if unknown := [name for name in parts if name not in PARTS]:
        raise CommandError(f"There is no part '{unknown[0]}'. Give --only some of {', '.join(PARTS)}.")
    with benchmarking(json_file):
        model_folder(CPU_MODEL)
        need_nodes(None)
        _stop_servers_on_signals()
        with tempfile.TemporaryDirectory(prefix="memplane-bench-") as folder:
            report(measure(Path(folder), parts, progress), json_file)


def bench_models(json_file: Path | None, num_conversations: int) -> None:
    from memplane.benchmarks.models.report import measure

    _stop_servers_on_signals()
    with benchmarking(json_file), tempfile.TemporaryDirectory(prefix="memplane-bench-") as folder:
        report(measure(Path(folder), num_conversations, progress), json_file)


def bench_peers(
    json_file: Path | None,
    model: str | None,
    turns: int,
    rounds: int,
    only: str | None,
    lmcache: Path,
    conversations: Path | None,
    context: int | None,
) -> None:
    from memplane.benchmarks.peers.report import measure
    from memplane.benchmarks.peers.setups import TWO_NODES, Setups
    from memplane.benchmarks.peers.traffic import Traffic

    with benchmarking(json_file):
        setups = Setups(model, lmcache, context)
        chosen = setups.choose(only)
        traffic = Traffic(setups, conversations, turns, rounds, progress)
        if any(setup.name == TWO_NODES for setup in chosen):
            need_nodes(None)
        _stop_servers_on_signals()
        report(measure(setups, chosen, traffic, progress), json_file)


def _stop_servers_on_signals() -> None:
    """The servers have sessions of their own, so they would outlive this process if it ended without unwinding."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # As SIGHUP is under nohup.
            signal.signal(number, signal.default_int_handler)
