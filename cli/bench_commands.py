"""The commands under `memplane bench`. Each imports what it needs when it runs."""

from pathlib import Path
from typing import Annotated, Any

import typer

from memplane.cli.options import command_group

bench = command_group(
    "Measure memplane on this machine.\n\n"
    "Each benchmark prints a table, and saves a plot as bench-NAME.png. Those that use public traces look for them in "
    "the folder that MEMPLANE_BENCH_DATA names."
)


def _model_option(default: str) -> Any:
    return typer.Option(metavar="NAME", help=f"A Hugging Face name or a folder. By default, {default}.")


_SMALL = "SmolLM2-135M-Instruct"
ModelOption = Annotated[str | None, _model_option(f"{_SMALL}, or Qwen3-4B-Instruct-2507 on a GPU")]
SmallModelOption = Annotated[str | None, _model_option(_SMALL)]
JsonOption = Annotated[
    Path | None, typer.Option("--json", help="Also write the figures to this file, and put the plot beside it.")
]
PromptsOption = Annotated[
    Path | None,
    typer.Option(
        help="Cut the prompts from this text or JSON Lines file, of up to 256 MiB. By default, from MLPerf's chats."
    ),
]
TraceOption = Annotated[
    Path | None,
    typer.Option(help="A trace in Mooncake's format, or Claude Code sessions. By default, the public traces."),
]
AddressOption = Annotated[
    str | None,
    typer.Option(metavar="RAY", help="Measure this running Ray cluster, from its head node. By default, start one."),
]
RoundsOption = Annotated[int, typer.Option(min=1, max=100, help="How many times each thing is measured.")]


def _positive(number: float | None) -> float | None:
    if number is not None and not 0 < number <= 1e6:
        raise typer.BadParameter("Give a number above 0, and up to a million.")
    return number


@bench.command()
def replay(
    json_file: JsonOption = None,
    trace: Annotated[
        str,
        typer.Option(
            help="mlperf, claude or mooncake, which are public; or your own file of hashes, or JSON Lines of chats."
        ),
    ] = "mlperf",
    url: Annotated[
        str | None,
        typer.Option(
            help="Measure this OpenAI-compatible server, with the key in MEMPLANE_API_KEY. By default, start memplane."
        ),
    ] = None,
    config: Annotated[
        Path | None,
        typer.Option(
            help="Start the models, pool and ingresses of this configuration, without its state and keys. "
            "By default, two replicas and a disk."
        ),
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(
            help="With --url, a name that the server knows. Otherwise a Hugging Face name or a folder: "
            f"by default {_SMALL}, or Qwen3-4B-Instruct-2507 on a GPU."
        ),
    ] = None,
    address: Annotated[
        str | None, typer.Option(metavar="RAY", help="Use this running Ray cluster, whose every node also sends load.")
    ] = None,
    sessions: Annotated[
        int, typer.Option(min=1, help="How many conversations to replay, from the trace's start.")
    ] = 20,
    turns: Annotated[int, typer.Option(min=0, help="How many consecutive turns of each to time, or 0 for all.")] = 4,
    context: Annotated[
        int | None,
        typer.Option(
            min=256, help="Shorten the conversations to fit this many tokens. By default, the model's context."
        ),
    ] = None,
    concurrency: Annotated[
        int,
        typer.Option(
            min=1, max=10_000, help="How many conversations run at once. Each waits its recorded delays, up to 10 s."
        ),
    ] = 4,
    rate: Annotated[
        float | None,
        typer.Option(
            callback=_positive,
            help="In place of --concurrency: send this many requests a second, on the recorded timetable.",
        ),
    ] = None,
    good_ttft: Annotated[
        float,
        typer.Option(
            callback=_positive, help="Goodput counts a request whose first token comes within this many seconds."
        ),
    ] = 2,
    good_token: Annotated[
        float,
        typer.Option(
            callback=_positive,
            help="Goodput counts a request whose later tokens take at most this many seconds, on average.",
        ),
    ] = 0.2,
) -> None:
    """Replay recorded agent traffic on memplane or another server."""
    from memplane.benchmarks.replay.figures import Objective
    from memplane.benchmarks.replay.report import Pace
    from memplane.cli.bench_traffic import Target, bench_replay

    pace = Pace(concurrency, rate, Objective(good_ttft, good_token))
    bench_replay(json_file, Target(url, config, model, address, context), trace, sessions, turns, pace)


@bench.command()
def peers(
    json_file: JsonOption = None,
    model: ModelOption = None,
    turns: Annotated[int, typer.Option(min=1, help="How many consecutive turns of each conversation to time.")] = 2,
    rounds: Annotated[int, typer.Option(min=1, max=6, help="How many times those turns are timed.")] = 3,
    only: Annotated[
        str | None,
        typer.Option(
            metavar="NAME,...",
            help="Run only these, of memplane, offloading, lmcache, lmcache_default, all_memory, round_robin, "
            "affinity and two_nodes (on a GPU, memplane_fp8). By default, all.",
        ),
    ] = None,
    lmcache: Annotated[
        Path, typer.Option(help="The Python environment that has LMCache. `make lmcache` builds it.")
    ] = Path("build/lmcache"),
    conversations: Annotated[Path | None, typer.Option(help="JSON Lines of chats, in place of MLPerf's.")] = None,
    context: Annotated[
        int | None,
        typer.Option(
            min=1024,
            help="The context in tokens, from which every cache is sized. By default, 4,096, or 32,768 on a GPU.",
        ),
    ] = None,
) -> None:
    """Compare memplane with LMCache and vLLM's own offloading.

    It sends the same agent conversations to each, and to plain vLLM.
    """
    from memplane.cli.bench_servers import bench_peers

    bench_peers(json_file, model, turns, rounds, only, lmcache, conversations, context)


@bench.command()
def overhead(
    json_file: JsonOption = None,
    replicas: Annotated[
        int, typer.Option(min=1, max=16, help="Compare this many replicas with as many `vllm serve`.")
    ] = 1,
) -> None:
    """Compare memplane's own cost with that of plain `vllm serve`.

    The model is tiny and has random weights, so that the time goes to what lies around the engine.
    """
    from memplane.cli.bench_servers import bench_overhead

    bench_overhead(json_file, replicas)


@bench.command("demo")
def bench_demo(json_file: JsonOption = None, model: ModelOption = None) -> None:
    """Compare the whole of `memplane demo` with the start of one `vllm serve`.

    Both use the same model and the same engine options. Downloads are not timed.
    """
    from memplane.cli.bench_servers import bench_demo

    bench_demo(json_file, model)


@bench.command()
def isolation(json_file: JsonOption = None) -> None:
    """Measure how long one tenant can make another wait.

    One tenant sends the costliest requests that it can. The model is tiny and has random weights.
    """
    from memplane.cli.bench_servers import bench_isolation

    bench_isolation(json_file)


@bench.command()
def models(
    json_file: JsonOption = None,
    conversations: Annotated[
        int, typer.Option(min=1, max=20, help="How many of MLPerf's conversations to replay.")
    ] = 3,
) -> None:
    """Measure reuse for models that do not have plain attention.

    They have sliding windows, recurrent layers or draft models. They are tiny, and have random weights.
    """
    from memplane.cli.bench_servers import bench_models

    bench_models(json_file, conversations)


@bench.command()
def longdoc(
    json_file: JsonOption = None,
    model: Annotated[str | None, _model_option("one dense and one mixture-of-experts model")] = None,
    prompts: PromptsOption = None,
) -> None:
    """Check that answers about long documents survive eviction.

    It asks with exact KV and with 8-bit KV.
    """
    from memplane.cli.bench import bench_longdoc

    bench_longdoc(json_file, model, prompts)


@bench.command()
def scale(json_file: JsonOption = None) -> None:
    """Measure how costs grow with sessions, context and replicas.

    It projects them to 1,000 replicas and a petabyte of KV.
    """
    from memplane.cli.bench import bench_scale

    bench_scale(json_file)


@bench.command()
def fleet(
    json_file: JsonOption = None,
    only: Annotated[
        str | None,
        typer.Option(
            metavar="NAME,...", help="Run only these, of roles, failover, admission and shared. By default, all."
        ),
    ] = None,
) -> None:
    """Measure a cluster whose nodes fail or overflow.

    Its parts are separate prefill replicas, streams whose replica dies, holding conversations back under overload, and
    the shared tier. The nodes are network namespaces, which need iproute2, and root or user namespaces.
    """
    from memplane.cli.bench_servers import bench_fleet

    bench_fleet(json_file, only)


@bench.command("oda")
def bench_oda(
    json_file: JsonOption = None,
    model: Annotated[str | None, _model_option(f"{_SMALL}, or Qwen3-1.7B on a GPU")] = None,
    prompts: PromptsOption = None,
    head: Annotated[
        Path | None,
        typer.Option(
            help="A recall head that was not trained on the prompts. If the file is missing, one is trained there. "
            "By default, one is trained and thrown away."
        ),
    ] = None,
) -> None:
    """Compare on-demand attention with full attention, in quality and speed."""
    from memplane.cli.bench import bench_oda

    bench_oda(json_file, model, prompts, head)


@bench.command("kernels")
def bench_kernels(json_file: JsonOption = None) -> None:
    """Compare each kernel's bandwidth with that of a plain copy."""
    from memplane.cli.bench import bench_kernels

    bench_kernels(json_file)


@bench.command("memory")
def bench_memory(
    json_file: JsonOption = None,
    model: ModelOption = None,
    rounds: RoundsOption = 15,
    encoder: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The embedding model. By default, that of `memory.embedding_model`."),
    ] = None,
    only_recall: Annotated[
        bool, typer.Option("--only-recall", help="Measure only search, which needs no cluster.")
    ] = False,
) -> None:
    """Measure search and corrections in memory.

    It asks questions of real manuals, counts stale answers after a correction, times the first token, and measures
    prefetch and a large store.
    """
    from memplane.cli.bench import bench_memory

    bench_memory(json_file, model, rounds, encoder, only_recall=only_recall)


@bench.command("directives")
def bench_directives(json_file: JsonOption = None, model: SmallModelOption = None, rounds: RoundsOption = 7) -> None:
    """Measure what editing and pinning a session cost.

    It compares splicing an edit into cached KV with computing it again, and floods the pool around a pinned session.
    """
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
    """Measure what a hit in the pool saves.

    It times a long prompt's first token: not cached, from the pool, from vLLM's own cache, and on plain `vllm serve`.
    """
    from memplane.cli.bench import bench_reuse

    bench_reuse(json_file, model, prompts, rounds, address)


@bench.command()
def transfer(json_file: JsonOption = None, rounds: RoundsOption = 9, address: AddressOption = None) -> None:
    """Measure how fast one node reads KV from another.

    It compares that with a bare socket and with `ray.get`.
    """
    from memplane.cli.bench import bench_transfer

    bench_transfer(json_file, rounds, address)


@bench.command()
def routing(
    json_file: JsonOption = None,
    trace: TraceOption = None,
    model: SmallModelOption = None,
    address: AddressOption = None,
) -> None:
    """Compare memplane's router with the usual ones, in simulation.

    It simulates 8 and 64 replicas, and first checks the simulator against two live nodes.
    """
    from memplane.cli.bench import bench_routing

    bench_routing(json_file, trace, model, address)


@bench.command()
def policy(
    json_file: JsonOption = None,
    trace: TraceOption = None,
    capacity_blocks: Annotated[
        int | None,
        typer.Option(
            min=1, max=10**9, help="The size of the cache, in blocks. By default, 2% of the trace's distinct blocks."
        ),
    ] = None,
    dram_blocks: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=10**9,
            help="For the SSD figures, the blocks of memory in front of that cache. By default, a quarter as many, "
            "and no fewer than the longest prompt has.",
        ),
    ] = None,
) -> None:
    """Compare the eviction policies on a trace, in simulation.

    It gives the hit rate at each capacity, and the writes to an SSD.
    """
    from memplane.cli.bench import bench_policy

    bench_policy(json_file, trace, capacity_blocks, dram_blocks)


@bench.command()
def tiers(
    json_file: JsonOption = None,
    folder: Annotated[Path, typer.Option(help="A folder on the disk to be measured. It needs 2 GB free.")] = Path(),
    model: ModelOption = None,
    prompts: PromptsOption = None,
    rounds: RoundsOption = 5,
) -> None:
    """Measure the pool's disk tier.

    It times reads, the first token after a restart, and the index of a million chunks.
    """
    from memplane.cli.bench import bench_tiers

    bench_tiers(json_file, folder, model, prompts, rounds)


@bench.command()
def codec(
    json_file: JsonOption = None, model: ModelOption = None, prompts: PromptsOption = None, rounds: RoundsOption = 8
) -> None:
    """Compare int8 and fp8 KV with exact KV, in size, perplexity and speed."""
    from memplane.cli.bench import bench_codec

    bench_codec(json_file, model, prompts, rounds)


@bench.command()
def authority(
    json_file: JsonOption = None,
    model: Annotated[
        str | None, _model_option("granite-3.1-1b-a400m-instruct, or Qwen3-4B-Instruct-2507 on a GPU")
    ] = None,
    scripted_only: Annotated[
        bool, typer.Option("--scripted-only", help="Use only the scripted model. The real one takes hours on a CPU.")
    ] = False,
) -> None:
    """Count the unsafe tool calls of agents under attack.

    It also counts the work that they finish, with and without the checks on their calls.
    """
    from memplane.cli.bench_agents import bench_authority

    bench_authority(json_file, model, scripted_only)


@bench.command()
def agentdojo(json_file: JsonOption = None) -> None:
    """Check AgentDojo's calls, of users and attackers, against templates.

    It runs no model, and needs `pip install ".[agentdojo]"`.
    """
    from memplane.cli.bench_agents import bench_agentdojo

    bench_agentdojo(json_file)


@bench.command()
def workflows(json_file: JsonOption = None) -> None:
    """Check that a crash repeats no tool call.

    It runs 200 workflows at once while their workers are killed, and measures what checking a call costs.
    """
    from memplane.cli.bench_agents import bench_workflows

    bench_workflows(json_file)
