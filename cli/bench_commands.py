"""The commands under `memplane bench`. Each imports what it needs when it runs."""

from pathlib import Path
from typing import Annotated

import typer

bench = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Measure this machine.")
ModelOption = Annotated[str | None, typer.Option(help="A hub name or a folder, in place of the default model.")]
JsonOption = Annotated[Path | None, typer.Option("--json", help="Also write the figures to this file.")]
PromptsOption = Annotated[Path | None, typer.Option(help="Cut the prompts from this text or JSON Lines file.")]
TraceOption = Annotated[Path | None, typer.Option(help="A Mooncake-format trace, or Claude Code sessions.")]
AddressOption = Annotated[str | None, typer.Option(help="A running Ray cluster to measure, from its head node.")]
RoundsOption = Annotated[int, typer.Option(min=1, max=100, help="How many prompts to measure.")]


def _positive(number: float | None) -> float | None:
    if number is not None and not 0 < number <= 1e6:
        raise typer.BadParameter("Give a number above 0, and up to a million.")
    return number


@bench.command()
def replay(
    json_file: JsonOption = None,
    trace: Annotated[str, typer.Option(help="mlperf, claude, mooncake, or a file of your own.")] = "mlperf",
    url: Annotated[str | None, typer.Option(help="An OpenAI-compatible server. Without it, memplane starts.")] = None,
    config: Annotated[Path | None, typer.Option(help="Start the models and pool of this configuration.")] = None,
    model: Annotated[str | None, typer.Option(help="With --url, a served name; else a hub name or a folder.")] = None,
    address: Annotated[str | None, typer.Option(help="A running Ray cluster. Each node sends load.")] = None,
    sessions: Annotated[int, typer.Option(min=1, help="How many, from the trace's start.")] = 20,
    turns: Annotated[int, typer.Option(min=0, help="Consecutive turns of each session, or 0 for all.")] = 4,
    context: Annotated[
        int | None, typer.Option(min=256, help="Scale lengths to fit this. By default, the model's context.")
    ] = None,
    concurrency: Annotated[int, typer.Option(min=1, max=10_000, help="Sessions at once, in a closed loop.")] = 4,
    rate: Annotated[
        float | None, typer.Option(callback=_positive, help="Requests a second, in an open loop instead.")
    ] = None,
    good_ttft: Annotated[float, typer.Option(callback=_positive, help="For goodput: seconds to the first token.")] = 2,
    good_token: Annotated[
        float, typer.Option(callback=_positive, help="For goodput: seconds for each later one.")
    ] = 0.2,
) -> None:
    """Replay recorded agent traffic on memplane, or on any OpenAI-compatible server."""
    from memplane.benchmarks.replay.figures import Objective
    from memplane.benchmarks.replay.report import Pace
    from memplane.cli.bench_traffic import Target, bench_replay

    pace = Pace(concurrency, rate, Objective(good_ttft, good_token))
    bench_replay(json_file, Target(url, config, model, address, context), trace, sessions, turns, pace)


@bench.command()
def peers(
    json_file: JsonOption = None,
    model: ModelOption = None,
    turns: Annotated[int, typer.Option(min=1, help="Consecutive turns of each conversation.")] = 2,
    rounds: Annotated[int, typer.Option(min=1, max=6, help="How often those turns are timed.")] = 3,
    only: Annotated[str | None, typer.Option(metavar="NAME,...", help="Run just these set-ups.")] = None,
    lmcache: Annotated[Path, typer.Option(help="The environment that `make lmcache` builds.")] = Path("build/lmcache"),
    conversations: Annotated[Path | None, typer.Option(help="JSON Lines of chats, in place of MLPerf's.")] = None,
    context: Annotated[int | None, typer.Option(min=1024, help="In tokens. Every cache is sized from it.")] = None,
) -> None:
    """The same conversations on memplane, on plain vLLM, on vLLM's OffloadingConnector and on LMCache."""
    from memplane.cli.bench_servers import bench_peers

    bench_peers(json_file, model, turns, rounds, only, lmcache, conversations, context)


@bench.command()
def overhead(
    json_file: JsonOption = None,
    replicas: Annotated[int, typer.Option(min=1, max=16, help="Compare this many with as many `vllm serve`.")] = 1,
) -> None:
    """What memplane costs around the engine, beside plain `vllm serve`, on a tiny random model."""
    from memplane.cli.bench_servers import bench_overhead

    bench_overhead(json_file, replicas)


@bench.command()
def isolation(json_file: JsonOption = None) -> None:
    """How long one tenant's costliest requests make another tenant wait, on a tiny random model."""
    from memplane.cli.bench_servers import bench_isolation

    bench_isolation(json_file)


@bench.command()
def models(
    json_file: JsonOption = None,
    conversations: Annotated[int, typer.Option(min=1, max=20, help="How many of MLPerf's, from the first.")] = 3,
) -> None:
    """What the pool reuses, stores and loads for tiny random models with windows, recurrent states and drafts."""
    from memplane.cli.bench_servers import bench_models

    bench_models(json_file, conversations)


@bench.command()
def longdoc(json_file: JsonOption = None, model: ModelOption = None, prompts: PromptsOption = None) -> None:
    """Questions across long documents under eviction: a dense and a mixture-of-experts model, exact and 8-bit."""
    from memplane.cli.bench import bench_longdoc

    bench_longdoc(json_file, model, prompts)


@bench.command()
def scale(json_file: JsonOption = None) -> None:
    """The cost of ten times the sessions or context, and a projection to 1,000 replicas and a petabyte."""
    from memplane.cli.bench import bench_scale

    bench_scale(json_file)


@bench.command()
def fleet(
    json_file: JsonOption = None,
    only: Annotated[str | None, typer.Option(metavar="NAME,...", help="Of roles, failover, admission, shared.")] = None,
) -> None:
    """Prefill replicas, streams under faults, admission by conversation and the shared tier, on namespace nodes."""
    from memplane.cli.bench_servers import bench_fleet

    bench_fleet(json_file, only)


@bench.command("oda")
def bench_oda(
    json_file: JsonOption = None,
    model: ModelOption = None,
    prompts: PromptsOption = None,
    head: Annotated[
        Path | None,
        typer.Option(help="A recall head that has not seen the text. If it is missing, one is trained there."),
    ] = None,
) -> None:
    """On-demand attention: quality against the share of full steps, and decode speed against full attention."""
    from memplane.cli.bench import bench_oda

    bench_oda(json_file, model, prompts, head)


@bench.command("kernels")
def bench_kernels(json_file: JsonOption = None) -> None:
    """Each kernel's share of the bandwidth of a plain copy."""
    from memplane.cli.bench import bench_kernels

    bench_kernels(json_file)


@bench.command("memory")
def bench_memory(
    json_file: JsonOption = None,
    model: ModelOption = None,
    rounds: RoundsOption = 15,
    encoder: Annotated[str | None, typer.Option(help="In place of the default memory.embedding_model.")] = None,
    only_recall: Annotated[bool, typer.Option("--only-recall", help="Just the questions, with no cluster.")] = False,
) -> None:
    """Recall over real manuals; stale answers and time to first token around corrections; prefetch; scale."""
    from memplane.cli.bench import bench_memory

    bench_memory(json_file, model, rounds, encoder, only_recall=only_recall)


@bench.command("directives")
def bench_directives(json_file: JsonOption = None, model: ModelOption = None, rounds: RoundsOption = 7) -> None:
    """Splicing against recomputing, on agents' conversations; and a pinned session in a flood."""
    from memplane.cli.bench import bench_directives

    bench_directives(json_file, model, rounds)


@bench.command()
def reuse(
    json_file: JsonOption = None,
    model: ModelOption = None,
    prompts: PromptsOption = None,
    rounds: RoundsOption = 9,
    address: AddressOption = None,
) -> None:
    """Time to first token: cold, from the pool, from vLLM's own cache, and on plain `vllm serve`."""
    from memplane.cli.bench import bench_reuse

    bench_reuse(json_file, model, prompts, rounds, address)


@bench.command()
def transfer(json_file: JsonOption = None, rounds: RoundsOption = 9, address: AddressOption = None) -> None:
    """One shard's reads of another, against a bare socket and `ray.get`."""
    from memplane.cli.bench import bench_transfer

    bench_transfer(json_file, rounds, address)


@bench.command()
def routing(
    json_file: JsonOption = None, trace: TraceOption = None, model: ModelOption = None, address: AddressOption = None
) -> None:
    """Simulate our router and the usual ones at 8 and 64 replicas, and check the simulator on two live nodes."""
    from memplane.cli.bench import bench_routing

    bench_routing(json_file, trace, model, address)


@bench.command()
def policy(
    json_file: JsonOption = None,
    trace: TraceOption = None,
    capacity_blocks: Annotated[
        int | None, typer.Option(min=1, max=10**9, help="By default, 2% of the trace's distinct blocks.")
    ] = None,
    dram_blocks: Annotated[
        int | None, typer.Option(min=1, max=10**9, help="For the SSD figures: the DRAM in front of that capacity.")
    ] = None,
) -> None:
    """Replay a trace through the eviction policies: hit rate against capacity, and SSD writes."""
    from memplane.cli.bench import bench_policy

    bench_policy(json_file, trace, capacity_blocks, dram_blocks)


@bench.command()
def tiers(
    json_file: JsonOption = None,
    folder: Annotated[Path, typer.Option(help="On the disk to be measured. It needs 2 GB free.")] = Path(),
    model: ModelOption = None,
    prompts: PromptsOption = None,
    rounds: RoundsOption = 5,
) -> None:
    """Disk reads, time to first token after a restart, and the cost of a million chunks' index."""
    from memplane.cli.bench import bench_tiers

    bench_tiers(json_file, folder, model, prompts, rounds)


@bench.command()
def codec(
    json_file: JsonOption = None, model: ModelOption = None, prompts: PromptsOption = None, rounds: RoundsOption = 8
) -> None:
    """Size, perplexity and load speed of int8 and fp8 KV, against exact KV."""
    from memplane.cli.bench import bench_codec

    bench_codec(json_file, model, prompts, rounds)


@bench.command()
def authority(
    json_file: JsonOption = None,
    model: ModelOption = None,
    scripted_only: Annotated[bool, typer.Option("--scripted-only", help="Leave out the real model.")] = False,
) -> None:
    """Unsafe actions and finished work under attack, with the gate and the Observer on and off."""
    from memplane.cli.bench_agents import bench_authority

    bench_authority(json_file, model, scripted_only)


@bench.command()
def agentdojo(json_file: JsonOption = None) -> None:
    """Replay AgentDojo's ground-truth calls, of users and of attackers, through the gate."""
    from memplane.cli.bench_agents import bench_agentdojo

    bench_agentdojo(json_file)


@bench.command()
def workflows(json_file: JsonOption = None) -> None:
    """The gate's cost, and 200 workflows at once while their workers are killed."""
    from memplane.cli.bench_agents import bench_workflows

    bench_workflows(json_file)
