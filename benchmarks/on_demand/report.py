"""`memplane bench oda`: trains a head on one part of a text, and measures it on the rest.

The head has a window of 256 and is trained on the first 70% of the text. On a GPU the model is Qwen3-1.7B. The tasks
come from the other 30%, and run on a real engine with the cost fallback off:
- Text: the log-likelihood of the last 96 of 1,024 tokens in 32 passages, decoded step by step.
- Long text: the same after 6,144 tokens, in 8 passages.
- Recall: 48 needles after the manner of RULER, beyond the window. Each answer begins with its needle's own words, which
  is what leads an n-gram match to it. A fact that is asked for in other words would depend on the head.

A task's score is the share of the gap that is recovered, from sinks and window alone to full attention. `gap_recovered`
and `full_step_share` are the worse of text's and recall's, at the head's own threshold.

Decode speed is a multiple of full attention's in the same engine, as the median of 5 paired rounds of 32 tokens. The
forced schedule ignores the head and makes 12.5% of the steps full, so it says nothing of quality.
"""

from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import AutoTokenizer

from memplane.benchmarks.data import MLPERF_FILE, MLPERF_SOURCE, BenchmarkError, published_file, read_text, spread_cuts
from memplane.benchmarks.model_files import kv_shape
from memplane.benchmarks.on_demand import quality, speed, tasks
from memplane.benchmarks.result import Result
from memplane.engine.config import ModelConfig
from memplane.engine.download import model_folder
from memplane.engine.on_demand.head import load_head
from memplane.engine.on_demand.offline import OfflineEngine
from memplane.engine.on_demand.training.run import DEFAULT_SHARE, Sizes, train

NUM_PASSAGES = 32
SCORED_TOKENS = 96
NUM_LOOKUPS = 48
TRAINING_PART = 0.7


class Setting(NamedTuple):
    model: str
    dtype: str
    batches: list[int]
    contexts: list[int]


ON_CPU = Setting("HuggingFaceTB/SmolLM2-135M-Instruct", "float32", [1, 8], [512, 2048, 6144])
ON_GPU = Setting("Qwen/Qwen3-1.7B", "bfloat16", [1, 4, 16], [4096, 8192, 16384, 32768])


def measure(name: str | None, path: Path | None, head: Path, progress: Callable[[str], None]) -> Result:
    setting = ON_GPU if torch.cuda.is_available() else ON_CPU
    name = ModelConfig(name=name or setting.model).name
    path = path or published_file(MLPERF_FILE, MLPERF_SOURCE)
    text = read_text(path)
    tokenizer = AutoTokenizer.from_pretrained(model_folder(name))
    tokenizer.model_max_length = 1 << 30  # Or it warns of texts that are cut before any model sees them.
    seen = text[: int(TRAINING_PART * len(text))]
    unseen = text[int(TRAINING_PART * len(text)) :]
    if not tokenizer.chat_template:
        raise BenchmarkError(f"{name} has no chat template. Choose an instruction-tuned model.")
    longest = max(setting.contexts) + SCORED_TOKENS + 1
    long_texts = spread_cuts(path, unseen, tokenizer.encode, max(setting.batches), longest)
    token_bytes = kv_shape(name, setting.dtype).token_bytes
    num_held = max(setting.batches) * (longest + 256)
    if torch.cuda.is_available() and num_held * token_bytes > 0.85 * torch.cuda.mem_get_info()[0]:
        needed = f"{num_held * token_bytes / 1e9:.0f} GB"
        raise BenchmarkError(f"The largest batch has {needed} of KV. Use a larger GPU, or a smaller --model.")
    if not head.exists():
        train(name, seen, head, Sizes.default(), DEFAULT_SHARE, progress)
    metadata = load_head(head)[1]
    length = 4 * metadata.window
    passages = spread_cuts(path, unseen, tokenizer.encode, NUM_PASSAGES, length)
    lookups = tasks.lookups(tokenizer, path, unseen, NUM_LOOKUPS, 3 * metadata.window, metadata.window)

    args = {"dtype": setting.dtype, "max_model_len": max(longest, length) + 256, "enable_trace_replay": True}
    args["kv_cache_memory_bytes"] = max(num_held, NUM_LOOKUPS * length) * token_bytes
    model = ModelConfig.model_validate({"name": name, "engine_args": args, "on_demand_attention": {"head": head}})
    progress("Starting the engine")
    with closing(OfflineEngine(model)) as engine:
        scores = {}
        asks = {
            "text": quality.continuing(engine, passages, SCORED_TOKENS),
            "recall": quality.looking_up(engine, lookups),
        }
        for kind, ask in asks.items():
            progress(f"Quality: {kind}")
            scores[kind] = quality.compare_gates(ask, metadata.threshold, progress)
            if scores[kind]["full"].value <= scores[kind]["local"].value:
                raise BenchmarkError(
                    f"On {kind}, full attention does no better than local. Choose another model or text."
                )
        progress("Speed")
        cells = speed.measure_speeds(engine, long_texts, setting.batches, setting.contexts, progress)
        progress("Quality: long text")  # Last, while the engine holds those texts.
        ask = quality.continuing(engine, long_texts, SCORED_TOKENS)
        scores["long_text"] = quality.compare_gates(ask, metadata.threshold, progress)
    method = (
        f"{name} in {setting.dtype}, one engine, window {metadata.window}, cost fallback off unless named. "
        f"The head was given, or saw the first {TRAINING_PART:.0%} of {path.name}; all tasks come from the rest. "
        f"text: log-likelihood of the last {SCORED_TOKENS} of {length} tokens in {NUM_PASSAGES} passages, decoded "
        f"step by step. recall: {NUM_LOOKUPS} RULER-style needles beyond the window, greedy. "
        "`local` sees only sinks and window; every other gate's local steps also see what they recall. "
        "The unprefixed figures are the worse of the two. long_text: as text, after the longest context. "
        f"Speed: {speed.DECODED_TOKENS} tokens a request, median of {speed.ROUNDS} paired rounds; `forced` ignores the "
        f"head's score and makes {speed.FORCED_SHARE:.1%} of the steps full, so it says nothing of quality. "
        "`full` runs in the same engine: on a GPU, with our decode kernel and without asynchronous scheduling."
    )
    return Result("oda", method, _quality_figures(scores) | _speed_figures(cells), lambda axes: _draw(axes, scores))


def _recovered(scores: dict[str, quality.Score], gate: str) -> float:
    return (scores[gate].value - scores["local"].value) / (scores["full"].value - scores["local"].value)


def _quality_figures(by_kind: dict[str, dict[str, quality.Score]]) -> dict[str, float]:
    both = by_kind["text"], by_kind["recall"]
    figures = {
        "gap_recovered": min(_recovered(scores, "learned") for scores in both),
        "full_step_share": max(scores["learned"].share for scores in both),
        "random_gap_recovered": max(_recovered(scores, "random") for scores in both),
        "local_over_full": by_kind["recall"]["local"].value / by_kind["recall"]["full"].value,
    }
    for kind, scores in by_kind.items():
        figures |= {f"{kind}.{gate}.score": scores[gate].value for gate in ("full", "local")}
        for gate in [gate for gate in scores if gate not in ("full", "local")]:
            figures[f"{kind}.{gate}.gap_recovered"] = _recovered(scores, gate)
            figures[f"{kind}.{gate}.full_step_share"] = scores[gate].share
    return figures


def _speed_figures(cells: dict[tuple[int, int], speed.Cell]) -> dict[str, float]:
    figures: dict[str, float] = {}
    for (batch, context), cell in sorted(cells.items()):
        figures[f"batch_{batch}.context_{context}.full_tokens_per_s"] = cell.full_tokens_per_s
        figures[f"batch_{batch}.context_{context}.full_step_share"] = cell.full_step_share
        for gate in ("learned", "forced", "fallback"):
            figures[f"batch_{batch}.context_{context}.{gate}_over_full"] = getattr(cell, gate)
    for batch in sorted({batch for batch, _ in cells}):
        for gate in ("learned", "forced"):
            speeds = {context: getattr(cell, gate) for (size, context), cell in cells.items() if size == batch}
            if even := speed.break_even(speeds):
                figures[f"batch_{batch}.{gate}_break_even_tokens"] = even
    return figures


def _draw(axes: Any, by_kind: dict[str, dict[str, quality.Score]]) -> None:
    for kind, scores in by_kind.items():
        points = sorted((score.share, _recovered(scores, gate)) for gate, score in scores.items() if gate != "random")
        (line,) = axes.plot(*zip(*points, strict=True), "o-", label=f"{kind}: learned gate, by threshold")
        random = scores["random"].share, _recovered(scores, "random")
        axes.plot(*random, "x", color=line.get_color(), markersize=10, label=f"{kind}: random gate")
    axes.set(xlabel="Share of full steps", ylabel="Gap recovered, from local to full")
    axes.legend()
