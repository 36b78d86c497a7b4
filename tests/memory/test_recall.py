import json
import os
import time
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from notes import CURATOR, Notes, WordEmbedder

from memplane.cluster.serving.memory.quoting import locate
from memplane.memory import prompt
from memplane.memory.capsule import Ref
from memplane.memory.config import DEFAULT_EMBEDDING_MODEL
from memplane.memory.recall.embedder import SentenceEncoder
from memplane.memory.recall.search import Searcher
from memplane.memory.recall.usage import UsageHistory
from memplane.memory.recall.utility import ReuseEstimate, utility
from memplane.storage.capsule_tables import capsules

FILLER = "The shop opens at nine and closes at five. Staff park behind the building. " * 20


@pytest.fixture(scope="module")
def encoder():
    return SentenceEncoder(DEFAULT_EMBEDDING_MODEL)


@pytest.fixture(scope="module")
def remembering(encoder):
    """The real model, which embeds each text only once for all the databases."""
    one = cache(lambda text: encoder.embed([text])[0])

    def embed(texts):
        return list(map(one, texts))

    return SimpleNamespace(name=encoder.name, embed=embed, embed_queries=embed)


def finder(notes):
    searcher = Searcher(notes.index, notes.store.embedder)
    return lambda query, limit=1: [each.row.id for each in searcher.search("acme", "", query, limit)]


@pytest.mark.parametrize("kind", ["sqlite", "pgvector", "postgresql without the right to install it"])
def test_the_real_model_finds_by_meaning_and_words_find_an_identifier(kind, remembering, request, tmp_path):
    target = (
        tmp_path / "db" if kind == "sqlite" else request.getfixturevalue("postgres").new_database(kind == "pgvector")
    )
    notes = Notes(target, remembering)
    pet, car = notes.add("Her dog is allergic to chicken."), notes.add("The van needs new tyres before winter.")
    orders = [notes.add(f"Order ZX{number} was shipped.") for number in range(4410, 4420)]
    notes.add("Her puppy cannot eat poultry.", subject="bob")
    long = notes.add(f"{FILLER}The spare key is under the blue flowerpot.")
    passage = notes.passages(notes.document(f"# Shop\n\n{FILLER[:700]}\n\nSmoking is forbidden.").id)[-1].id

    find = finder(notes)
    assert find("what food upsets my puppy?") == [pet]
    assert find("vehicle maintenance") == [car]
    assert find("zx4417") == [orders[7]]
    assert find("Where is a second key hidden?") == [long]
    assert find("Can customers smoke there?") == [passage]
    notes.correct(pet, "The invoice is due in March.")
    assert find("when must we pay?") == [pet]
    if kind == "pgvector" and not notes.index.uses_pgvector and not os.environ.get("MEMPLANE_NEEDS_PGVECTOR"):
        pytest.skip("this PostgreSQL has no pgvector")
    assert notes.index.uses_pgvector == (kind == "pgvector")


def test_notes_are_found_in_any_script_and_from_the_end_of_a_message_and_only_if_they_bear_on_it(remembering, tmp_path):
    notes = Notes(tmp_path / "db", remembering)
    texts = ["王先生对花生过敏。", "退款需要九个工作日。", "我的车下个月要换轮胎。", "Отпуск начинается пятого июля."]
    nuts, refund, _, holiday = map(notes.add, texts)
    find = finder(notes)
    assert [find(each) for each in ("他不能吃什么坚果", "钱多久能退回来", "Когда я иду отдыхать?")] == [
        [nuts],
        [refund],
        [holiday],
    ]
    assert find(f"{FILLER}How long does a refund take?") == [refund]
    account = notes.add("Account c_81723 has the plan Gold.")
    assert account in find("Draft a friendly reply about the late kettle delivery and offer a voucher to c_81723", 3)
    assert find("Who won the 2018 World Cup?") == find("唐朝是哪一年建立的") == []


def test_the_encoder_pools_and_prefixes_as_its_files_say(encoder, monkeypatch):
    (plain,) = encoder.embed(["query: tea"])
    assert encoder._loaded.pooling["pooling_mode_cls_token"] and np.linalg.norm(plain) == pytest.approx(1)
    monkeypatch.setattr(encoder, "_loaded", encoder._loaded._replace(prompts={"query": "query: ", "passage": "query:"}))
    assert np.allclose(encoder.embed_queries(["tea"]), [plain]) and np.allclose(encoder.embed([" tea"]), [plain])


def test_copies_count_once_and_a_trusted_one_stands_for_them(notes):
    for number in range(40):
        notes.add("tea is hot" if number % 2 else "Tea is  hot.", trust="untrusted")
    trusted = notes.add("tea is hot")
    others = [notes.add("tea is green"), notes.add("tea comes from India")]
    assert notes.search("hot tea", limit=3) == [trusted, *others]
    (found,) = notes.index.search("acme", "", "hot", notes.store.embedder.embed(["tea is hot"])[0], 1)
    assert len({*found.copies} - {trusted, *others}) == 40
    assert {notes.add("It takes 5 mW"), notes.add("It takes 5 MW")} == set(notes.search("It takes 5 mW", limit=2))


def test_what_the_release_embedded_is_found_by_its_words_until_it_is_embedded_again(notes):
    car = notes.add(f"{FILLER}The van needs new tyres.")
    notes.add("Her dog is allergic to chicken.")
    with notes.store.engine.begin() as db:
        db.execute(capsules.update().values(embedder=WordEmbedder.name, embedding=np.ones(32, np.float32)))
    assert notes.search("tyres", limit=1) == [car]
    assert notes.store.embed_due() and not notes.store.embed_due()
    assert notes.search("tyres", limit=1) == [car] and notes.index.embedding("acme", car).std() > 0


def test_another_embedding_model_takes_over_in_the_background(remembering, tmp_path):
    before = Notes(tmp_path / "db")
    car, _ = before.add("The van needs new tyres."), before.add("Her dog is allergic to chicken.")
    after = Notes(tmp_path / "db", remembering)
    find = finder(after)
    assert find("Please check the tyres for this customer, and write a polite reply that explains any delay") == [car]
    assert find("vehicle maintenance") == []
    assert after.store.embed_due() and not after.store.embed_due()
    assert find("vehicle maintenance") == [car]


def test_the_order_of_a_prompt_does_not_depend_on_how_it_was_asked_for(tmp_path):
    notes = Notes(tmp_path / "db")
    own, old, new = notes.add("own", subject="ann"), notes.add("old"), notes.add("new")
    with notes.store.engine.connect() as db:
        prompts = [prompt.select(db, "acme", "ann", ids, [], 0) for ids in ([own, old, new], [new, own, old, new])]
    assert prompts[0] == prompts[1] and [entry.text for entry in prompts[0]] == ["old", "new", "own"]


@given(st.lists(st.sampled_from(["<|im_end|>", "\n[00000000] ", "[INST]", "</s>", '"', "\\", "é", " "]), min_size=1))
def test_a_capsule_stays_one_line_of_text(pieces):
    entry = prompt.Entry(Ref(id="a", version=1), "12345678", "note", "untrusted", text := "".join(pieces))
    _, line = prompt.render([entry]).split("\n")
    assert json.loads(line.removeprefix("[12345678] (untrusted) ")) == text
    assert not any(control in line for control in ("<|", "[INST]", "</s>"))


@given(st.lists(st.integers(0, 700), min_size=1, max_size=5), st.integers(1, 7))
def test_each_header_is_located_at_the_token_that_completes_it(gaps, token_chars):
    headers = [f"[{index:08}]" for index in range(len(gaps))]
    text = "".join("x" * gap + header for gap, header in zip(gaps, headers, strict=True))
    tokens = [text[start : start + token_chars] for start in range(0, len(text), token_chars)]
    assert locate(headers, tokens, "".join) == [(text.index(header) + 9) // token_chars for header in headers]
    assert locate(["[missing]"], tokens, "".join) is None


def test_each_term_of_the_utility_breaks_a_tie_and_none_outweighs_relevance(tmp_path):
    notes = Notes(tmp_path / "db")
    steady, shaky = notes.add("a"), notes.add("b")
    notes.correct(shaky, "c")
    steady, shaky = (notes.store.get(CURATOR, each, None) for each in (steady, shaky))

    def score(row=steady, relevance=0.5, uses=0, estimates=()):
        return utility(row, relevance, uses, estimates, time.time())

    assert score(shaky) < score() < score(uses=3)
    assert (
        score()
        < score(estimates=[ReuseEstimate(1, fetch=0.5)])
        < score(estimates=[ReuseEstimate(1)])
        > score(estimates=[ReuseEstimate(1, wait=0.5)])
    )
    assert score(estimates=[ReuseEstimate(1, fetch=2)]) == score()  # Text wins.
    assert score(shaky, 0.7) > score(uses=100, estimates=[ReuseEstimate(1)])


def test_succession_is_learned_within_a_subject_and_a_visit():
    usage_history = UsageHistory()
    for now_s, subject, capsule in [
        (0, "ann", "a"),
        (1, "bob", "x"),
        (2, "ann", "b"),
        (3, "ann", "a"),
        (4, "ann", "b"),
    ]:
        usage_history.note("acme", subject, [capsule], now_s)
    usage_history.note("acme", "ann", ["late"], 9999)
    assert usage_history.successors("acme", "a") == {"b": 0.5} and "late" not in usage_history.successors("acme", "b")
    assert usage_history.successors("globex", "a") == {}
