"""`recall_at_5`: whether search finds the answers to model-labelled questions in real manuals, in three scripts.

A hit is one of the first five results that has the answer's words and is from its document. Many questions are in other
words than their answers, few are only a word or two, and 60 have no answer in the manuals. All were written before
search was tuned. Every third was held out of the tuning, and of the choice of encoder.

`bm25_recall_at_5` and `encoder_recall_at_5` use one half of the search alone, on the same passages.
`silent_on_unrelated` and `silent_on_computing` are the shares of unanswerable questions, on everyday matters and on
other software, that get no result.

It needs Pandoc, and these files in `manuals/` under MEMPLANE_BENCH_DATA. `npm pack npm@11.19.1` fetches the first, and
`apt-get download` on Debian 12 the others.
- From npm 11.19.1, under docs/content: package-json.md, folders.md, npmrc.md, scripts.md, logging.md, scope.md and
  workspaces.md.
- From debian-policy 4.6.2.0, after gunzip: fhs-3.0.pdf.
- From debian-faq-ru 11.1, each with .ru.html: basic-defs, compatibility, customizing, ftparchives, pkg-basics and
  uptodate.
- From debian-reference-zh-cn 2.100: ch03.zh-cn.html to ch06.zh-cn.html.
"""

import csv
import re
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from memplane.agents.ledger.quoting import QuotingWorkflows
from memplane.benchmarks.data import BenchmarkError, published_file
from memplane.benchmarks.result import Result, bars
from memplane.memory import documents, rows
from memplane.memory.capsule import Author, NewDocument
from memplane.memory.files import reading
from memplane.memory.files.errors import UnreadableFile
from memplane.memory.recall.embedder import SentenceEncoder
from memplane.memory.recall.index import Found, Index
from memplane.memory.recall.search import Searcher
from memplane.memory.store import Store
from memplane.storage.database import Row, open_database

NUM_PLACES = 5
AUTHOR = Author("bench")
_SOURCES = {
    ".md": "npmjs.com, in npm 11.19.1, under docs/content",
    ".pdf": "packages.debian.org, in debian-policy 4.6.2.0",
    ".ru.html": "packages.debian.org, in debian-faq-ru 11.1",
    ".zh-cn.html": "packages.debian.org, in debian-reference-zh-cn 2.100",
}
_HEADLINES = ("recall_at_5", "bm25_recall_at_5", "encoder_recall_at_5")
_SCRIPTS = {".ru.html": "cyrillic", ".zh-cn.html": "han", "": "latin"}


class Question(NamedTuple):
    part: str
    """`tuning` or `held_out`."""
    document: str
    kind: str
    text: str
    answer: str
    """Words that a passage of that document has if it holds the answer. `&` stands between runs of them."""

    @property
    def script(self) -> str:
        return next(script for ending, script in _SCRIPTS.items() if self.document.endswith(ending))

    def is_answered_by(self, passage: Row) -> bool:
        if passage.provenance["source"] != self.document:
            return False
        return all(_letters(run) in _letters(passage.text) for run in self.answer.split("&"))


def load_questions() -> list[Question]:
    with Path(__file__).with_name("questions.tsv").open(encoding="utf-8") as file:
        _, *lines = csv.reader(file, delimiter="\t", quoting=csv.QUOTE_NONE)
    return [Question(*[*line, ""][:5]) for line in lines]


def find_manuals(questions: Sequence[Question]) -> list[Path]:
    names = dict.fromkeys(question.document for question in questions if question.document)
    return [
        published_file(f"manuals/{name}", source)
        for name in names
        for ending, source in _SOURCES.items()
        if name.endswith(ending)
    ]


def measure(
    questions: Sequence[Question],
    manuals: Sequence[Path],
    encoder: SentenceEncoder,
    folder: Path,
    progress: Callable[[str], None],
) -> Result:
    """All the manuals go into one store, as `memory add` would put them there. It needs no cluster."""
    store = Store(open_database(folder / "recall.db"), encoder, QuotingWorkflows())
    passages = []
    for path in manuals:
        progress(f"Embedding {path.name}")
        passages += _add(store, path)
    progress(f"Asking {len(questions)} questions")
    searcher = Searcher(Index(store.engine, encoder.name), encoder)
    found = {"": [searcher.search(AUTHOR.tenant, "", each.text, NUM_PLACES) for each in questions]}
    vectors = encoder.embed_queries([each.text for each in questions])
    for name, meaning_share in (("bm25_", 0), ("encoder_", 1)):
        index = Index(store.engine, encoder.name, meaning_share)
        asked = zip(questions, vectors, strict=True)
        found[name] = [index.search(AUTHOR.tenant, "", each.text, vector, NUM_PLACES) for each, vector in asked]
    store.engine.dispose()

    figures = _figures(questions, found)
    num_answerable = sum(bool(each.answer) for each in questions)
    figures["answers_in_no_passage"] = sum(
        not any(map(each.is_answered_by, passages)) for each in questions if each.answer
    )
    method = (
        f"Recall: {encoder.name}, on {num_answerable} model-labelled questions and {len(questions) - num_answerable} "
        f"that have no answer, over {len(passages):,} passages of {len(manuals)} documents, whose median length is "
        f"{statistics.median(len(each.text) for each in passages):.0f} characters."
    )
    shares = {name: value for name, value in figures.items() if "recall_at_5" in name}
    return Result("memory", method, figures, bars(shares, "Share of questions answered in the first five passages"))


def _add(store: Store, path: Path) -> list[Row]:
    try:
        text = reading.read(path).text
    except UnreadableFile as error:
        raise BenchmarkError(f"{path} {error}") from None
    document = documents.add_document(store, AUTHOR, NewDocument(name=path.name, text=text)).receipt.id
    with store.engine.connect() as db:
        return rows.passages(db, AUTHOR.tenant, document)


def _figures(questions: Sequence[Question], found: dict[str, list[list[Found]]]) -> dict[str, float]:
    groups: dict[str, list[float]] = {}
    for name, results in found.items():
        for question, result in zip(questions, results, strict=True):
            held_out = ["held_out_"] if question.part == "held_out" else []
            if question.answer:
                is_hit = any(question.is_answered_by(each.row) for each in result)
                details = [] if name else [f"{question.script}_", f"{question.kind}_"]
                for group in ("", *held_out, *details):
                    groups.setdefault(f"{group}{name}recall_at_5", []).append(is_hit)
            elif not name:
                for group in ("", *held_out):
                    groups.setdefault(f"{group}silent_on_{question.kind}", []).append(not result)
    return {
        name: statistics.fmean(groups[name]) for name in sorted(groups, key=lambda name: (name not in _HEADLINES, name))
    }


def _letters(text: str) -> str:
    """Markup, spacing and letter case do not count."""
    return re.sub(r"[\s`*_]+", "", text.casefold())
