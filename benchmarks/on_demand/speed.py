"""Decode speed against full attention, over context and batch size."""

import statistics
from collections.abc import Callable
from typing import NamedTuple

from memplane.benchmarks.on_demand.quality import share_of
from memplane.engine.on_demand.offline import OfflineEngine, OfflineRequest
from memplane.engine.on_demand.steps import OnDemandParams

DECODED_TOKENS = 32
FORCED_SHARE = 0.125
ROUNDS = 5


class Cell(NamedTuple):
    """The speed of each gate is a multiple of the first."""

    full_tokens_per_s: float
    learned: float
    forced: float
    fallback: float
    """The learned gate, with the cost fallback on."""
    full_step_share: float
    """Of the learned gate."""


def measure_speeds(
    engine: OfflineEngine,
    texts: list[list[int]],
    batches: list[int],
    contexts: list[int],
    progress: Callable[[str], None],
) -> dict[tuple[int, int], Cell]:
    """By batch and context. No two requests share a block, and every gate decodes the same true tokens."""
    gates = [
        None,
        OnDemandParams(),
        OnDemandParams(forced_share=FORCED_SHARE),
        OnDemandParams(costs=engine.measure_costs()),
    ]
    cells = {}
    for context in contexts:
        for batch in batches:
            sampling = [
                {"max_tokens": DECODED_TOKENS + 1, "trace_decode_token_ids": text[context:][: DECODED_TOKENS + 1]}
                for text in texts[:batch]
            ]
            engine.run([OfflineRequest(text[:context], None, {"max_tokens": 1}) for text in texts[:batch]])
            rounds = []
            for _ in range(ROUNDS):
                runs = [
                    [OfflineRequest(text[:context], gate, each) for text, each in zip(texts, sampling, strict=False)]
                    for gate in gates
                ]
                replies = [engine.run(jobs) for jobs in runs]
                full_s, *others_s = (max(reply.decode_s for reply in each) for each in replies)
                speeds = [full_s / each_s for each_s in others_s]
                rounds.append([batch * DECODED_TOKENS / full_s, *speeds, share_of(replies[1])])
            cell = cells[batch, context] = Cell(*map(statistics.median, zip(*rounds, strict=True)))
            progress(
                f"  {batch} x {context} tokens: learned gate {cell.learned:.2f}, forced schedule {cell.forced:.2f}"
            )
    return cells


def break_even(speeds: dict[int, float]) -> int | None:
    """The context from which the speed stays above 1, on a line between those measured. None if it never does."""
    contexts = sorted(speeds)
    losing = [index for index, context in enumerate(contexts) if speeds[context] <= 1]
    if not losing or losing[-1] == len(contexts) - 1:
        return None if losing else contexts[0]
    low = contexts[losing[-1]]
    high = contexts[losing[-1] + 1]
    return round(low + (high - low) * (1 - speeds[low]) / (speeds[high] - speeds[low]))
