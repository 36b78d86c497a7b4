"""`bench overhead`: what memplane costs around the engine, beside plain `vllm serve`.

Both servers run on the CPU, even where there is a GPU, with one thread for each engine. vLLM inspects the model's
architecture before either starts, so that neither pays for that. Every reply is checked, and one failure ends the run.

CPU time and memory are the kernel's counts for every process that a server started. "The engine" is vLLM's EngineCore
process, with our connector in it. Everything else is "outside the engine", Ray included.

The figures, by the load that gives them:
- `short_ttft`: the median of 150 short prompts, sent one at a time.
- `agent_turn_ttft`: the median of 60 short turns, one at a time, after a cached history of 30,000 made-up characters.
- `cpu_per_request`, `burst_throughput`: 600 replies of one token, 32 at once.
- `cpu_per_token`, `engine_cpu`, `stream_throughput`: 128 streams of 256 tokens, 32 at once.
- `memory`: anonymous memory, which leaves out files and the pool, at rest after those loads.
- `idle_cores`: the cores that memplane uses over 10 s at rest; it is not a ratio. Much of it is a timer of Ray's, which
  wakes each actor a hundred times a second.
- `responses_whole_cpu`, `messages_streamed_throughput` and the like: each of the four protocols gets about 5 s of
  replies of 64 tokens, 32 at once, first streamed and then whole. These are for each generated token, because
  /v1/messages has no `ignore_eos` and may stop early. `worst_protocol_*` is the worst of these cases. A whole reply
  does worst, since it has no stream on which to win back what its request costs. `responses` leaves `store` at its
  default, so memplane writes each response to its database and vLLM does not. `unstored_responses` turns that off.

With N replicas, a load of 32 at once has N times the clients and N times the requests. One ingress then stands against
N front ends of vLLM's.
"""

import secrets
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from memplane.benchmarks.memplane_up import memplane_up
from memplane.benchmarks.model_files import tokenizer_of
from memplane.benchmarks.overhead import phases, prompts, random_model
from memplane.benchmarks.overhead.client import Target
from memplane.benchmarks.overhead.resources import anonymous_bytes
from memplane.benchmarks.plain_vllm import vllm_servers
from memplane.benchmarks.result import Result, bars
from memplane.benchmarks.server_process import ServerProcess

Figures = dict[str, float]
# Each ratio, and the figure of each server that it divides.
_RATIOS = {
    "short_ttft": "short_first_token_s",
    "agent_turn_ttft": "agent_turn_first_token_s",
    "cpu_per_request": "burst_other_cpu_s",
    "cpu_per_token": "stream_other_cpu_s",
    "engine_cpu": "stream_engine_cpu_s",
    "burst_throughput": "burst_tokens_per_s",
    "stream_throughput": "stream_tokens_per_s",
    "start": "start_s",
    "memory": "memory_gib",
}


def measure(folder: Path, num_replicas: int, progress: Callable[[str], None]) -> Result:
    """The model is written to `folder`. Each server runs alone, and gets the same requests."""
    random_model.save_random_model(folder)
    model = random_model.served(folder, num_replicas)
    chat = phases.chat_phases(prompts.agent_history(tokenizer_of(model.name)), num_replicas)
    protocols = phases.protocol_phases(num_replicas)
    key = secrets.token_hex(16)
    random_model.have_vllm_inspect(folder)

    def figures_of(servers: Sequence[ServerProcess], started_s: float) -> Figures:
        found = {"start_s": time.monotonic() - started_s}
        target = Target([server.port for server in servers], model.alias[0], key)
        found |= _run_phases(servers, target, chat, progress)
        progress(f"{servers[0].name}, at rest")
        found["idle_cores"] = phases.measure_idle_cores(servers)
        found["memory_gib"] = anonymous_bytes(servers) / 2**30
        return found | _run_phases(servers, target, protocols, progress)

    progress("vllm serve: starting")
    started_s = time.monotonic()
    with vllm_servers(model, num_replicas, random_model.ON_CPU | {"OMP_NUM_THREADS": "1"}) as servers:
        theirs = figures_of(servers, started_s)

    progress("memplane up: starting")
    tenants = {"bench": {"keys": [{"name": "client", "secret": key}]}}
    started_s = time.monotonic()
    with memplane_up(model, {"tenants": tenants}, variables=random_model.ON_CPU) as server:
        ours = figures_of([server], started_s)

    ratios = compare(ours, theirs, [phase.name for phase in protocols])
    behind = {
        f"{name}_{figure}": found[figure]
        for figure in _RATIOS.values()
        for name, found in (("memplane", ours), ("vllm", theirs))
    }
    figures = ratios | {"idle_cores": ours["idle_cores"], "vllm_idle_cores": theirs["idle_cores"]} | behind
    return Result("overhead", _method(num_replicas), figures, bars(ratios, "memplane over vllm serve"))


def compare(ours: Figures, theirs: Figures, protocol_phases: Sequence[str]) -> Figures:
    def ratio(figure: str) -> float:
        return ours[figure] / theirs[figure]

    cpu = {f"{name}_cpu": ratio(f"{name}_other_cpu_s") for name in protocol_phases}
    throughput = {f"{name}_throughput": ratio(f"{name}_tokens_per_s") for name in protocol_phases}
    worst = {"worst_protocol_cpu": max(cpu.values()), "worst_protocol_throughput": min(throughput.values())}
    return {name: ratio(figure) for name, figure in _RATIOS.items()} | worst | cpu | throughput


def _run_phases(
    servers: Sequence[ServerProcess], target: Target, chosen: Sequence[phases.Phase], progress: Callable[[str], None]
) -> Figures:
    found: Figures = {}
    for phase in chosen:
        cost = phases.measure_phase(servers, target, phase)
        progress(
            f"{servers[0].name}, {phase.name}: {cost.tokens_per_s:.0f} tokens a second, each with "
            f"{1e3 * cost.engine_cpu_s:.3f} ms of CPU in the engine and {1e3 * cost.other_cpu_s:.3f} ms outside it"
        )
        found |= {f"{phase.name}_{name}": value for name, value in cost._asdict().items()}
    return found


def _method(num_replicas: int) -> str:
    return (
        f"A Llama of one layer and width {random_model.HIDDEN_SIZE} with RANDOM WEIGHTS, on the CPU in float32, with "
        f"the tokenizer of {random_model.TOKENIZER_MODEL}. Ratios are `memplane up` with {num_replicas} replica(s) "
        f"over {num_replicas} `vllm serve` process(es) of one thread, among which the clients are spread. The two run "
        "in turn, and share the cores with the client. Short prompts and agent turns are sent one at a time; a turn "
        f"follows {prompts.HISTORY_MESSAGES} cached messages of {prompts.MESSAGE_CHARS} made-up characters. The other "
        f"loads have {phases.CLIENTS_PER_REPLICA} clients for each replica, and replies of 1 token (burst), "
        f"{phases.STREAM_TOKENS} (stream) or up to {phases.PROTOCOL_TOKENS} (each protocol, begun for "
        f"{phases.PROTOCOL_DURATION_S} s). CPU time and anonymous memory are the kernel's counts for every process "
        "that a server started. CPU is for each generated token, and outside the engine unless it is named for it."
    )
