"""`bench longdoc`: concurrent questions across long documents, whose KV fits neither the engine nor DRAM.

Documents of 768, 1,536 and 3,072 tokens (on a GPU, up to 30,720) each get three planted facts, and are read once. Then
every fact is asked for, three questions at once. The engine's cache holds only the longest document, DRAM half of that,
and a disk the rest. It runs a dense model and a mixture of experts, each with no cache, with exact KV and with int8.

`exact_equals_uncached` and `int8_equals_uncached` are the shares of answers that equal the uncached ones, and `reuse`
is the lowest share of prompt tokens reused. Times are medians to the first token, with queueing.
"""

import itertools
import random
import statistics
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import httpx

from memplane.benchmarks.client import DEADLINE_S, chat_body
from memplane.benchmarks.data import MLPERF_FILE, MLPERF_SOURCE, published_file, read_text, spread_cuts
from memplane.benchmarks.model_files import kv_shape, tokenizer_of
from memplane.benchmarks.replay.sender import TIERS
from memplane.benchmarks.result import Result
from memplane.benchmarks.reuse import CPU_MODEL
from memplane.benchmarks.tiers import Cluster
from memplane.benchmarks.timing import Timed, time_chat
from memplane.cluster.config.schema import Config
from memplane.cluster.launch.preflight import free_port
from memplane.engine.config import GPU_MODEL, count_gpus, default_model
from memplane.kvpool.config import MIN_TIER_BYTES, Codec

EXPERTS_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
CPU_LENGTHS = (768, 1536, 3072)
GPU_LENGTHS = (4096, 12288, 30720)
ANSWER_TOKENS = 12
SPARE_TOKENS = 256
_PLACES = ("harbour", "library", "stadium")


class Question(NamedTuple):
    length: int
    prompt: str
    answer: str


def measure(
    folder: Path, model: str | None, text_file: Path | None, cluster: Cluster, progress: Callable[[str], None]
) -> Result:
    on_gpu = count_gpus() > 0
    models = {"model": model} if model else {"dense": GPU_MODEL if on_gpu else CPU_MODEL, "moe": EXPERTS_MODEL}
    lengths = GPU_LENGTHS if on_gpu else CPU_LENGTHS
    path = text_file or published_file(MLPERF_FILE, MLPERF_SOURCE)
    asked = {kind: questions(name, path, lengths) for kind, name in models.items()}
    figures: dict[str, float] = {}
    curves: dict[str, list[float]] = {}
    for kind, name in models.items():
        runs: dict[str, list[Timed]] = {}
        codecs: tuple[Codec, ...] = ("exact", "int8")
        for codec in codecs:
            config = _config(name, codec, max(lengths), folder / f"{kind}-{codec}")
            with cluster(config):
                if codec == "exact":
                    progress(f"{name}: answering with no cache")
                    runs["uncached"] = _ask(config, asked[kind], len(lengths), cache="off")
                progress(f"{name}: reading the documents, and answering from {codec} KV")
                reading = [
                    each._replace(prompt=each.prompt.rpartition("\n")[0]) for each in asked[kind][: len(lengths)]
                ]
                _ask(config, reading, 1)
                runs[codec] = _ask(config, asked[kind], len(lengths))
        for run, timed in runs.items():
            curves[f"{kind} {run}"] = times_s = [
                statistics.median(each.first_token_s for each in timed[index :: len(lengths)])
                for index in range(len(lengths))
            ]
            found = {f"ttft_{length}_s": time_s for length, time_s in zip(lengths, times_s, strict=True)}
            found |= _judge(name, asked[kind], timed, runs["uncached"])
            figures |= {f"{kind}_{run}_{key}": value for key, value in found.items()}
    equal = {f"{c}_equals_uncached": min(figures[f"{kind}_{c}_equal"] for kind in models) for c in ("exact", "int8")}
    equal["reuse"] = min(figures[f"{kind}_{codec}_reuse"] for kind in models for codec in ("exact", "int8"))
    method = (
        f"{' and '.join(f'{each} in {kv_shape(each).dtype}' for each in models.values())}, on one replica. "
        "Documents of "
        f"{', '.join(map(str, lengths))} tokens, each with {len(_PLACES)} planted facts, are read once. Then every "
        f"fact is asked for, {len(lengths)} questions at once, for {ANSWER_TOKENS} greedy tokens. The engine's cache "
        "holds only the longest document, DRAM half of that, and a disk the rest. Times are medians, with queueing."
    )

    def draw(axes: Any) -> None:
        for label, times_s in curves.items():
            axes.loglog(lengths, times_s, "o-", label=label)
        axes.set(xlabel="document tokens", ylabel="seconds to the first token")
        axes.legend(ncols=2)

    return Result("longdoc", method, equal | figures, draw)


def questions(model: str, path: Path, lengths: Sequence[int]) -> list[Question]:
    """They take the documents in turn, so that each finds its own evicted."""
    tokenizer = tokenizer_of(model)
    rng = random.Random(0)
    by_document = []
    cuts = spread_cuts(
        path,
        read_text(path),
        lambda part: tokenizer.encode(part, add_special_tokens=False).ids,
        len(lengths),
        max(lengths),
    )
    for length, ids in zip(lengths, cuts, strict=True):
        codes = [str(rng.randrange(1000, 10_000)) for _ in _PLACES]
        size = length // (len(_PLACES) + 1)
        facts = [f"\nThe gate code of the {place} is {code}.\n" for place, code in zip(_PLACES, codes, strict=True)]
        document = "".join(
            tokenizer.decode(ids[n * size : (n + 1) * size]) + fact for n, fact in enumerate([*facts, ""])
        )
        by_document.append(
            [
                Question(length, f"{document}\n\nWhat is the gate code of the {place}? Give only the number.", code)
                for place, code in zip(_PLACES, codes, strict=True)
            ]
        )
    return list(itertools.chain.from_iterable(zip(*by_document, strict=True)))


def _config(name: str, codec: Codec, longest: int, folder: Path) -> Config:
    model = default_model(name)
    shape = kv_shape(name)
    context = longest + SPARE_TOKENS
    model.engine_args.update(max_model_len=context, kv_cache_memory_bytes=(context + 128) * shape.token_bytes)
    stored = longest * (shape.token_bytes if codec == "exact" else 2 * shape.layers * shape.heads * shape.head_size)
    disk = {"path": folder / "kv", "capacity": max(8 * stored, 1 << 30)}
    pool = {"dram": max(stored // 2, MIN_TIER_BYTES), "codec": codec, "disks": [disk]}
    document = {"http": {"port": free_port()}, "state_dir": folder / "state", "models": [model], "pool": pool}
    return Config.model_validate(document)


def _ask(config: Config, asked: list[Question], concurrency: int, **options: str) -> list[Timed]:
    bodies = [chat_body(each.prompt, "", ANSWER_TOKENS, options) for each in asked]
    with httpx.Client(timeout=DEADLINE_S, trust_env=False) as http, ThreadPoolExecutor(concurrency) as threads:
        return list(threads.map(lambda body: time_chat(http, config.http.url, body), bodies))


def _judge(model: str, asked: list[Question], timed: list[Timed], uncached: list[Timed]) -> dict[str, float]:
    texts = map(tokenizer_of(model).decode, (each.token_ids for each in timed))
    found = {"accuracy": statistics.fmean(each.answer in text for each, text in zip(asked, texts, strict=True))}
    if timed is not uncached:
        total = sum(each.last_chunk["usage"]["prompt_tokens"] for each in timed)
        found["equal"] = statistics.fmean(a.token_ids == b.token_ids for a, b in zip(timed, uncached, strict=True))
        for tier in TIERS[:3]:
            found[f"reuse_{tier}"] = sum(each.last_chunk["memplane"]["reused"][tier] for each in timed) / total
        found["reuse"] = sum(found[f"reuse_{tier}"] for tier in TIERS[:3])
    return found
