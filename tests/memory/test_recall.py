import json
import os
import random
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st
from notes import CURATOR, Notes

from memplane.cluster.serving.memory.quoting import locate
from memplane.memory import prompt
from memplane.memory.capsule import Ref
from memplane.memory.config import DEFAULT_EMBEDDING_MODEL
from memplane.memory.passages import MAX_CHARS, split
from memplane.memory.recall.embedder import SentenceEncoder
from memplane.memory.recall.habits import Habits
from memplane.memory.recall.utility import Replay, utility


@pytest.fixture(scope="module")
def encoder():
    return SentenceEncoder(DEFAULT_EMBEDDING_MODEL)


@pytest.mark.parametrize("kind", ["sqlite", "pgvector", "postgresql without the right to install it"])
def test_the_real_model_finds_by_meaning_and_words_find_an_identifier(kind, encoder, request, tmp_path):
    target = (
        tmp_path / "db" if kind == "sqlite" else request.getfixturevalue("postgres").new_database(kind == "pgvector")
    )
    notes = Notes(target, encoder)
    pet, car = notes.add("Her dog is allergic to chicken."), notes.add("The van needs new tyres before winter.")
    orders = [notes.add(f"Order ZX{number} was shipped.") for number in range(4410, 4420)]
    notes.add("Her puppy cannot eat poultry.", subject="bob")

    assert notes.search("what food upsets my puppy?", limit=1) == [pet]
    assert notes.search("vehicle maintenance", limit=1) == [car]
    assert notes.search("zx4417", limit=1) == [orders[7]]
    notes.correct(pet, "The invoice is due in March.")
    assert notes.search("when must we pay?", limit=1) == [pet]
    if kind == "pgvector" and not notes.index.uses_pgvector and not os.environ.get("MEMPLANE_NEEDS_PGVECTOR"):
        pytest.skip("this PostgreSQL has no pgvector")
    assert notes.index.uses_pgvector == (kind == "pgvector")


def test_another_embedding_model_takes_over_in_the_background(encoder, tmp_path):
    before = Notes(tmp_path / "db")
    car, _ = before.add("The van needs new tyres."), before.add("Her dog is allergic to chicken.")
    after = Notes(tmp_path / "db", encoder)
    assert after.search("tyres", limit=1) == [car]
    assert after.store.embed_due() and not after.store.embed_due()
    assert after.search("vehicle maintenance", limit=1) == [car]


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


@given(st.lists(st.sampled_from(["word", "x" * 700, " ", ". ", "\n", "\n\n", "# Title\n", "\u3002"]), max_size=60))
def test_passages_lose_no_word_and_ignore_how_lines_end(pieces):
    passages = split(text := "".join(pieces))
    assert "".join("".join(passages).split()) == "".join(text.split())
    assert all(0 < len(passage) <= MAX_CHARS for passage in passages)
    assert split(text.replace("\n", " \r\n")) == passages


def test_an_edit_in_one_long_paragraph_changes_few_passages():
    rng = random.Random(0)
    sentences = [" ".join(f"w{rng.randrange(999)}" for _ in range(rng.randrange(5, 25))) + "." for _ in range(500)]
    before, after = (
        split(" ".join(sentences)),
        split(" ".join([*sentences[:3], "A new sentence here.", *sentences[3:]])),
    )
    assert len(before) > 40 and len(set(after) - set(before)) <= 3


def test_each_term_of_the_utility_breaks_a_tie_and_none_outweighs_relevance(tmp_path):
    notes = Notes(tmp_path / "db")
    steady, shaky = notes.add("a"), notes.add("b")
    notes.correct(shaky, "c")
    steady, shaky = (notes.store.get(CURATOR, each, None) for each in (steady, shaky))

    def score(row=steady, relevance=0.5, uses=0, replays=()):
        return utility(row, relevance, uses, replays, time.time())

    assert score(shaky) < score() < score(uses=3)
    assert (
        score()
        < score(replays=[Replay(1, fetch=0.5)])
        < score(replays=[Replay(1)])
        > score(replays=[Replay(1, wait=0.5)])
    )
    assert score(replays=[Replay(1, fetch=2)]) == score()  # Text wins.
    assert score(shaky, 0.7) > score(uses=100, replays=[Replay(1)])


def test_succession_is_learned_within_a_subject_and_a_visit():
    habits = Habits()
    for now_s, subject, capsule in [
        (0, "ann", "a"),
        (1, "bob", "x"),
        (2, "ann", "b"),
        (3, "ann", "a"),
        (4, "ann", "b"),
    ]:
        habits.note("acme", subject, [capsule], now_s)
    habits.note("acme", "ann", ["late"], 9999)
    assert habits.successors("acme", "a") == {"b": 0.5} and "late" not in habits.successors("acme", "b")
    assert habits.successors("globex", "a") == {}
