"""Explains a miss by the prompts that came before it. The latest stay in the ingress's memory, up to a limit."""

import random
import time
from collections import OrderedDict, deque
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from memplane.cluster.serving.model_call import ModelCall
from memplane.engine.channel.messages import Generation
from memplane.engine.protocols.packed_tokens import pack
from memplane.engine.reuse import Miss, MissCause
from memplane.engine.verification.findings import Sample

PROMPTS_PER_SALT = 64
MAX_TOKENS = 4 << 20
SAMPLE_TOKENS = 24
NUM_SAMPLES = 3
MAX_COMPARED_TOKENS = 1 << 19
_OVERHEAD_TOKENS = 256  # What keeping one more prompt costs.


class _Seen(NamedTuple):
    tokens: NDArray[np.int32]
    computed_s: float
    sample: Sample | None
    """Less its tokens. None if its KV is not what computing it again would give."""
    request_id: str
    subject: str


class SeenPrompts:
    def __init__(self) -> None:
        self._prompts: OrderedDict[tuple[str, str | None], deque[_Seen]] = OrderedDict()
        self._num_tokens = 0

    def explain(self, generation: Generation, miss: Miss, chunk_tokens: int, call: ModelCall) -> Miss:
        """Call at its first token. Only prompts that could have shared KV are compared, so never another tenant's."""
        if (
            not generation.options.use_cache
            or generation.media
            or miss.cause in (MissCause.NOT_POOLED, MissCause.POOL_OFF)
        ):
            return miss
        tokens = np.frombuffer(pack(generation.tokens), np.int32)
        group = generation.prompt["cache_salt"], generation.adapter
        earlier = self._prompts.pop(group, deque())
        subject = call.subject or ""
        if miss.cause == MissCause.NOT_CACHED:
            computed = [seen for seen in earlier if seen.computed_s < call.began_s]
            miss = _compare(tokens, computed, miss, chunk_tokens, subject)
        sample = Sample([], group[0], generation.options.tenant, generation.adapter)
        is_plain = not call.spliced and len(tokens) >= chunk_tokens
        earlier.appendleft(_Seen(tokens, time.monotonic(), sample if is_plain else None, call.id, subject))
        self._prompts[group] = earlier
        self._num_tokens += len(tokens) + _OVERHEAD_TOKENS
        while len(earlier) > PROMPTS_PER_SALT or self._num_tokens > MAX_TOKENS:
            oldest = group if len(earlier) > PROMPTS_PER_SALT else next(iter(self._prompts))
            self._num_tokens -= len(self._prompts[oldest].pop().tokens) + _OVERHEAD_TOKENS
            if not self._prompts[oldest]:
                del self._prompts[oldest]
        return miss

    def samples(self, count: int, max_tokens: int) -> list[Sample]:
        """Half are the newest, and half are drawn from the rest."""
        plain = [seen for earlier in self._prompts.values() for seen in earlier if seen.sample]
        plain.sort(key=lambda seen: -seen.computed_s)
        newest = plain[: count - count // 2]
        rest = plain[count - count // 2 :]
        chosen = newest + random.sample(rest, min(count // 2, len(rest)))
        return [seen.sample._replace(tokens=seen.tokens[:max_tokens].tolist()) for seen in chosen if seen.sample]


def _compare(tokens: NDArray[np.int32], earlier: list[_Seen], miss: Miss, chunk_tokens: int, subject: str) -> Miss:
    """A prompt has diverged, and is not just new, if what follows the change was seen before."""
    end = miss.at_token + chunk_tokens
    shared = [(_count_common(tokens[:end], seen.tokens), seen) for seen in earlier]
    if any(count == end for count, _ in shared):
        return Miss(cause=MissCause.EVICTED, at_token=miss.at_token)
    budget = MAX_COMPARED_TOKENS
    for count, seen in sorted(shared, key=lambda each: -each[0]):
        if count < miss.at_token or budget < 0:
            break
        # The samples lie where the earlier prompt had text, since an agent's prompt also grows at its end.
        length = min(len(tokens), len(seen.tokens)) - count - SAMPLE_TOKENS
        rest = seen.tokens[count:].tobytes()
        starts = [count + length * (index + 1) // (NUM_SAMPLES + 1) for index in range(NUM_SAMPLES)]
        if (
            length > SAMPLE_TOKENS
            and 2 * sum(tokens[at : at + SAMPLE_TOKENS].tobytes() in rest for at in starts) > NUM_SAMPLES
        ):
            named = seen.request_id if seen.subject in ("", subject) else None  # Never another subject's.
            return Miss(cause=MissCause.DIVERGED, at_token=miss.at_token, diverged_at_token=count, diverged_from=named)
        budget -= len(seen.tokens)
    return miss


def _count_common(first: NDArray[np.int32], second: NDArray[np.int32]) -> int:
    differs = first[: len(second)] != second[: len(first)]
    return int(differs.argmax()) if differs.any() else len(differs)
