"""`bench peers`: the same agent traffic on memplane, on plain vLLM, and on others that offload KV."""

from collections.abc import Callable, Mapping, Sequence

from memplane.benchmarks.data import BenchmarkError
from memplane.benchmarks.peers.plot import comparison
from memplane.benchmarks.peers.ratios import ratios
from memplane.benchmarks.peers.setups import LMCACHE_DEFAULT_CHUNK_TOKENS, NUM_REPLICAS, TWO_NODES, Setup, Setups
from memplane.benchmarks.peers.traffic import Row, Traffic
from memplane.benchmarks.replay import figures, plots
from memplane.benchmarks.result import Result, bars


def measure(setups: Setups, chosen: Sequence[Setup], traffic: Traffic, progress: Callable[[str], None]) -> Result:
    rows = {}
    failures = []
    for setup in chosen:
        try:
            rows[setup.name] = traffic.run(setup)
        except BenchmarkError as error:
            if not setup.is_optional:
                raise
            failures.append(f"{setup.name} could not run: {error}")
            progress(failures[-1])

    summaries = {name: row.summary() for name, row in rows.items()}
    found = ratios(rows)
    if "memplane" in rows:
        found["reuse_over_ceiling"] = summaries["memplane"]["reuse_over_ceiling"]
    working_sets = [row.working_set_tokens for row in rows.values() if row.working_set_tokens]
    if working_sets:
        found["working_set_over_engine_cache"] = working_sets[0] / (NUM_REPLICAS * setups.engine_tokens)
    found["length_scale"] = traffic.workload.scale
    found |= {f"{name}_{key}": value for name, summary in summaries.items() for key, value in summary.items()}

    ttfts_s = {
        name: [each.first_token_s for timed in row.timed_rounds for each in timed]
        for name, row in rows.items()
        if row.timed_rounds
    }
    reuse = {name: each["reuse_over_ceiling"] for name, each in summaries.items() if "reuse_over_ceiling" in each}
    return Result(
        "peers",
        " ".join([_method(setups, traffic), *_tuning(setups, rows), *failures]),
        found,
        comparison(summaries),
        details=[plots.distributions(ttfts_s, "seconds to the first token"), bars(reuse, "reuse over the ceiling")],
        requests=[request for name, row in rows.items() for request in figures.rows(row.sent, setup=name)],
    )


def _method(setups: Setups, traffic: Traffic) -> str:
    return (
        f"{setups.model.name}, dtype {setups.model.engine_args.get('dtype', 'auto')}; {NUM_REPLICAS} engines with "
        f"{setups.num_threads} CPU thread(s), blocks of {setups.chunk_tokens} tokens and a cache of "
        f"{setups.engine_tokens} tokens each. {traffic.description} All run at once, in a closed loop, for "
        f"{traffic.num_rounds} round(s) that share only the turns before them; round_robin and affinity run the "
        f"first, and are compared with memplane's first. Every other set-up has {setups.pool_bytes / 2**30:.2f} GiB "
        "more for each engine: all_memory is vLLM behind affinity with those bytes in its own cache. The client "
        "chooses among the peers' engines, so they pay for no proxy. A hit is a prompt that has left the engine's "
        "cache, sent alone; its load is its time less that of sending it again."
    )


def _tuning(setups: Setups, rows: Mapping[str, Row]) -> list[str]:
    notes = []
    if "memplane" in rows:
        notes.append("memplane is `memplane up` on one node, with its defaults.")
    if TWO_NODES in rows:
        notes.append(f"{TWO_NODES} is memplane with a node for each engine and a head, joined by TCP.")
    if "offloading" in rows:
        notes.append(
            "offloading is vLLM's OffloadingConnector behind affinity, with chunks of one block and LRU eviction, "
            "storing prompts only."
        )
        if not setups.on_gpu:
            notes.append("Its CUDA copy is replaced by memmove, and a hit runs in the step that loads it.")
    if rows.keys() & {"lmcache", "lmcache_default"}:
        notes.append(
            f"lmcache is {setups.lmcache_versions()}, behind affinity, with one server for both engines, LRU "
            f"eviction and chunks of one block, storing prompts only, with eager prefetch; lmcache_default keeps "
            f"its own size of {LMCACHE_DEFAULT_CHUNK_TOKENS}. ttft_over_lmcache is against the faster."
        )
    return notes
