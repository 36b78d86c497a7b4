"""`make test-gpu`: what has to work on a GPU, in one run with one report. Run it in the repository's folder.

copy           blocks go to pinned memory and back unchanged, and a store waits for the work before it
    dense, hybrid  a tiny model gives equal tokens cold, from DRAM, and from a disk after the shard restarts
    codec          the 8-bit kernels match torch, and a hit through int8 is close to a cold prompt
    splice         the kernel that rotates keys matches torch, and a spliced prompt matches a cold one
    on-demand      the attention kernel matches torch, and a mixed batch matches Transformers
    offloading     `bench peers` serves every request with hits, beside vLLM's offloading; ratios are only reported
    drafts         with n-gram or suffix drafts, or FP8 weights, a hit from the pool equals one from the engine's cache

A stage that fails or hangs is ended, and the next begins. One in which any test skipped has not passed.
"""

import argparse
import json
import random
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from memplane.benchmarks.gpu_report import describe_machine, render
from memplane.benchmarks.gpu_stages import DEVICE_VARIABLE, Outcome, Stage, bench_stage, run_stages, tests_stage
from memplane.cluster.launch.environment import EVERY_CLUSTER
from memplane.engine import gpus

DEADLINE_S = 20 * 60 - 10
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_ENGINES = "tests/gpu/test_engines.py"
_OTHER_ENGINES = "tests/engine/on_demand/test_gpu.py"
_WORDS = ("red", "fox", "under", "seven", "stones", "sleeps", "and", "wakes", "the", "river", "runs", "north")


def plan(folder: Path, model: str) -> list[Stage]:
    """The order is from the simplest on, so that the first failure is the one to read."""
    peers = ["peers", "--only=memplane,offloading", f"--model={model}", "--context=4096", "--rounds=1"]
    peers.append(f"--conversations={_write_conversations(folder / 'conversations.jsonl')}")
    equal_tokens = f"{_ENGINES}::test_tokens_are_equal_cold_from_the_pool_and_from_a_disk"
    codec = f"{_ENGINES}::test_a_hit_through_the_codec_is_close"
    splice = f"{_ENGINES}::test_a_splice_turns_its_keys_to_their_new_place"
    on_demand = f"{_OTHER_ENGINES}::test_a_mixed_batch_agrees_with_transformers"
    return [
        tests_stage("copy", 60, folder, "tests/kernels/test_block_copy.py"),
        tests_stage("dense", 150, folder, f"{equal_tokens}[dense]"),
        tests_stage("hybrid", 180, folder, f"{equal_tokens}[hybrid]"),
        tests_stage("codec", 110, folder, "tests/kernels/test_quantise.py", codec),
        tests_stage("splice", 110, folder, "tests/kernels/test_rotate.py", splice),
        tests_stage("on-demand", 140, folder, "tests/kernels/test_decode_attention.py", on_demand),
        bench_stage("offloading", 300, folder, "ttft_over_offloading", *peers),
        tests_stage("drafts", 120, folder, _OTHER_ENGINES, f"--deselect={on_demand}"),
    ]


def check(stages: Sequence[Stage], deadline_s: float, report: Path, *, on_cpu: bool) -> bool:
    """Whether every stage passed. The report is written anew after each, so a run that is stopped leaves one."""
    title = "memplane's GPU tests" + ", rehearsed on a CPU" * on_cpu
    variables = EVERY_CLUSTER | {DEVICE_VARIABLE: "cpu" if on_cpu else "cuda", "VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
    machine = describe_machine()
    outcomes: list[Outcome] = []
    report.write_text(render(title, machine, stages, outcomes))
    print(f"{len(stages)} stages, in at most {(deadline_s - time.monotonic()) / 60:.0f} minutes.", flush=True)
    try:
        for outcome in run_stages(stages, deadline_s, variables):
            outcomes.append(outcome)
            report.write_text(render(title, machine, stages, outcomes))
            print(f"{outcome.stage.name:<12}{outcome.findings.result:<11}{outcome.duration_s:4.0f} s", flush=True)
    except KeyboardInterrupt:
        print("Stopped.")
    num_passed = sum(each.findings.result == "passed" for each in outcomes)
    print(f"{num_passed} of {len(stages)} stages passed. The report to attach to a bug is {report}.")
    return num_passed == len(stages)


def main(words: Sequence[str]) -> int | str:
    deadline_s = time.monotonic() + DEADLINE_S
    parser = argparse.ArgumentParser(
        prog="make test-gpu", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("stages", nargs="*", help="Run only these.")
    parser.add_argument("--model", default=SMALL_MODEL, help="For the comparison with OffloadingConnector.")
    parser.add_argument("--folder", type=Path, default=Path("build/gpu"), help="For the report and the whole logs.")
    parser.add_argument("--on-cpu", action="store_true", help="Rehearse: run what can run without a GPU.")
    given = parser.parse_args(words)
    if given.on_cpu:
        gpus.hide()
    elif cause := gpus.why_unusable():
        return cause
    elif not gpus.count_visible():
        return "No GPU is visible, and these tests need one. Check `nvidia-smi` and CUDA_VISIBLE_DEVICES."
    given.folder.mkdir(parents=True, exist_ok=True)
    stages = plan(given.folder, given.model)
    names = [stage.name for stage in stages]
    if unknown := set(given.stages) - set(names):
        return f"No stage is called {min(unknown)}. Name some of: {' '.join(names)}."
    chosen = [stage for stage in stages if stage.name in (given.stages or names)]
    return 0 if check(chosen, deadline_s, given.folder / "report.md", on_cpu=given.on_cpu) else 1


def _write_conversations(path: Path) -> Path:
    """Of random words, so that nothing has to be fetched. Each is a little longer than the context."""
    rng = random.Random(0)
    with path.open("w") as file:
        for _ in range(20):
            turns = [("user", 2000), ("assistant", 24), *[("user", 400), ("assistant", 24)] * 5]
            messages = [{"role": role, "content": " ".join(rng.choices(_WORDS, k=count))} for role, count in turns]
            print(json.dumps({"messages": messages}), file=file)
    return path


if __name__ == "__main__":
    for number in (signal.SIGTERM, signal.SIGHUP):  # A stage has a session of its own, and would outlive this process.
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    sys.exit(main(sys.argv[1:]))
