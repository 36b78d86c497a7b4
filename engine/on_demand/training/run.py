"""Trains a recall head for a frozen model, from text."""

import random
import time
import warnings
from collections.abc import Callable
from contextlib import closing
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from blake3 import blake3

from memplane.engine.download import ModelError, model_folder, weight_digests
from memplane.engine.on_demand.architecture import why_unsuited
from memplane.engine.on_demand.head import SINKS, HeadMetadata, RecallHead, head_bytes
from memplane.engine.on_demand.training.fitting import Point, evaluate, fit
from memplane.engine.on_demand.training.gains import load_model, measure_gains
from memplane.engine.on_demand.training.passages import cut_passages, plant_lookups
from memplane.engine.on_demand.training.workspace import Workspace, write_whole

MIN_PASSAGES = 10
SHORT_WINDOWS = 4
LONG_WINDOWS = 16
DEFAULT_SHARE = 0.25
REPORTED_SHARES = (0.125, 0.25, 0.4, 0.5, 0.6, 0.75)
_PROGRESS_PERIOD_S = 10


@dataclass(frozen=True)
class Sizes:
    window: int
    width: int
    tokens: int

    @staticmethod
    def default(**given: int | None) -> "Sizes":
        """On a GPU, the window and the width are those of the method's authors."""
        sizes = Sizes(2048, 1024, 1 << 22) if torch.cuda.is_available() else Sizes(256, 128, 1 << 17)
        return replace(sizes, **{name: value for name, value in given.items() if value is not None})


class Trained(NamedTuple):
    metadata: HeadMetadata
    points: list[Point]
    mean_gain: float
    num_held_out: int
    """Positions."""


def train(name: str, text: str, out: Path, sizes: Sizes, share: float, progress: Callable[[str], None]) -> Trained:
    """The head's own threshold is the one at which `share` of the held-out steps are full."""
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    warnings.filterwarnings("ignore", "`past_key_values` is deprecated")  # Every version that vLLM admits takes it.
    folder = model_folder(name)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    passages, num_training = _passages(folder, text, sizes)
    weights = weight_digests(folder)
    job = blake3(repr((weights, astuple(sizes), passages)).encode()).hexdigest(8)
    with closing(Workspace(out.with_name(f"{out.name}.work"), job)) as work:
        is_quick = device == "cuda" or torch.cpu.get_capabilities().get("avx512_bf16")
        model = load_model(folder, device, torch.bfloat16 if is_quick else torch.float32)
        _measure(model, passages, sizes.window, work, progress)
        torch.manual_seed(0)
        embed = model.get_input_embeddings()
        head = RecallHead(embed.embedding_dim, sizes.width).to(device)
        fit(head, embed, work, list(range(num_training)), progress)
        held_out = list(range(num_training, len(passages)))
        shares = sorted({*REPORTED_SHARES, share})
        points, mean_gain = evaluate(head, embed, work, held_out, shares)
        shape: dict[str, Any] = {"window": sizes.window, "hidden_size": embed.embedding_dim, "width": sizes.width}
        label = folder.name if Path(name).is_absolute() else name
        threshold = points[shares.index(share)].threshold
        metadata = HeadMetadata(version=2, model=label, weights=weights, threshold=threshold, **shape)
        write_whole(out, head_bytes(head, metadata))
        work.remove()
    return Trained(metadata, points, mean_gain, sum(len(passages[n]) - 1 - SINKS - sizes.window for n in held_out))


def _passages(folder: Path, text: str, sizes: Sizes) -> tuple[list[list[int]], int]:
    """And how many of them, from the first, are for training. The last tenth is held out, with nothing planted.

    A third of the tokens go to long passages, where the method pays and far more of what matches is of no use.
    """
    config = transformers.AutoConfig.from_pretrained(folder)
    if reason := why_unsuited(config):
        raise ModelError(f"On-demand attention cannot serve this model, because {reason}. Choose another.")
    context = getattr(config, "max_position_embeddings", 1 << 30)
    length, long_length = (min(count * sizes.window, context) for count in (SHORT_WINDOWS, LONG_WINDOWS))
    if length < 2 * sizes.window:
        raise ModelError(f"The model's context is {length} tokens. Give a --window of at most {length // 2}.")
    if sizes.tokens < MIN_PASSAGES * length:
        raise ModelError(f"--tokens is too low for this window. Give at least {MIN_PASSAGES * length}.")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    passages = cut_passages(tokenizer, text, max(2 * sizes.tokens // 3 // length, MIN_PASSAGES), length)
    if len(passages) < MIN_PASSAGES:
        raise ModelError(
            f"The text fills {len(passages)} passages of {length} tokens. "
            f"Give enough for {MIN_PASSAGES}, or a smaller --window."
        )
    long_passages = cut_passages(tokenizer, text, (sizes.tokens - len(passages) * length) // long_length, long_length)
    training = list[list[int]]()
    held_out = list[list[int]]()
    for some in (passages, long_passages):
        training += some[: len(some) - len(some) // 10]
        held_out += some[len(some) - len(some) // 10 :]
    for index in range(0, len(training), 2):
        training[index] = plant_lookups(tokenizer, training[index], sizes.window, random.Random(index))
    return training + held_out, len(training)


def _measure(
    model: Any, passages: list[list[int]], window: int, work: Workspace, progress: Callable[[str], None]
) -> None:
    missing = [index for index in range(len(passages)) if not work.has(index)]
    if num_kept := len(passages) - len(missing):
        progress(f"Resuming from {work.folder}: {num_kept} of {len(passages)} passages are done")
    began_s = time.monotonic()
    next_line_s = 0.0
    for count, index in enumerate(missing, 1):
        work.put(index, measure_gains(model, passages[index], window))
        if (spent_s := time.monotonic() - began_s) >= next_line_s or count == len(missing):
            left = f"{spent_s / count * (len(missing) - count) / 60:.1f} min left"
            progress(f"Running the model: passage {num_kept + count} of {len(passages)}, {left}")
            next_line_s = spent_s + _PROGRESS_PERIOD_S
