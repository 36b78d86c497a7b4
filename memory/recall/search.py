"""Finds the capsules that bear on a text, and no others."""

import numpy as np

from memplane.memory.recall.embedder import SentenceEncoder
from memplane.memory.recall.index import Found, Index, Query
from memplane.memory.recall.windows import query_windows

LEAST_RELEVANCE = 0.2
# To one encoder unrelated texts have a cosine of 0.1, and to another 0.75. These show what it is.
_UNRELATED = (
    "The committee will publish its report in spring.",
    "A grey heron stood at the edge of the lake.",
    "Copper conducts heat better than steel.",
    "She left her umbrella at the theatre.",
    "The function returns an empty list.",
    "Prices rose by two percent.",
    "Мост через реку построили за три года.",
    "Он долго искал свои очки.",
    "В таблице приведены результаты измерений.",  # noqa: RUF001
    "博物馆的东门正在维修。",
    "他把那封信放进了抽屉。",
    "这个参数的默认值为零。",
    "Der Zaun wurde grün gestrichen.",
    "El concierto terminó muy tarde.",
    "机の上に古い地図があります。",
    "وصلت السفينة إلى الميناء صباحا.",
)


class Searcher:
    """Its calls block, and may come on any thread."""

    def __init__(self, index: Index, encoder: SentenceEncoder) -> None:
        self._index = index
        self._encoder = encoder
        self._background: float | None = None

    def search(self, tenant: str, subject: str, text: str, limit: int) -> list[Found]:
        windows = query_windows(text)
        vectors = self._encoder.embed_queries(windows)
        background = self._measure_background()
        queries = [Query(each, vector, background) for each, vector in zip(windows, vectors, strict=True)]
        ranked = self._index.rank(tenant, subject, queries, limit)
        return [each for each in ranked if each.relevance >= LEAST_RELEVANCE or each.is_named]

    def neighbours(self, tenant: str, subject: str, capsule_id: str, limit: int) -> list[Found]:
        """By meaning alone."""
        if (vector := self._index.embedding(tenant, capsule_id)) is None:
            return []
        return self._index.rank(tenant, subject, [Query("", vector, self._measure_background())], limit)

    def _measure_background(self) -> float:
        if self._background is None:
            vectors = np.stack(self._encoder.embed(_UNRELATED))
            self._background = float(np.median((vectors @ vectors.T)[np.triu_indices(len(vectors), 1)]))
        return self._background
