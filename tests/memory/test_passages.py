import random

from hypothesis import given, settings
from hypothesis import strategies as st

from memplane.memory.passages import MAX_CONTEXT_CHARS, MAX_SIZE, size_of, split
from memplane.memory.recall.terms import terms_of
from memplane.memory.recall.windows import WINDOW_SIZE, entries

GUIDE = """---
title: "Setup"
section: 5
---

## Install

It takes a minute.

These are required:

* a key

* a folder

For example:

```sh
# not a heading

run --key k
```

Fees
----

Prices in euros:

| Plan | Price |
|---|--:|
| Basic \\| old | 5 |
| Pro | |

## Empty
"""
PIECES = [
    "@",
    "x" * 700,
    "\u5b57" * 400,
    " ",
    ". ",
    "\n",
    "\n\n",
    "\n# @\n",
    "\n### @\n",
    "\u3002",
    ":",
    "\n- ",
    "\n  ",
]
PIECES += ["\n```\n", "\n| @ | @ |\n|-|-|\n| @ | @ |\n", "|", "\n---\n"]


def texts(document):
    return [passage.text for passage in split(document)]


def test_a_passage_has_its_headings_its_list_and_its_code_and_a_row_has_its_columns():
    assert texts(GUIDE) == [
        "# Setup\n## Install\nIt takes a minute.\nThese are required:\n* a key\n* a folder\n"
        "For example:\n```sh\n# not a heading\n\nrun --key k\n```",
        "# Setup\n## Fees\nPrices in euros:\nPlan: Basic | old; Price: 5",
        "# Setup\n## Fees\nPrices in euros:\nPlan: Pro",
        "# Setup\n## Empty",
    ]


def test_each_part_of_a_long_list_or_function_says_what_it_belongs_to():
    items = texts("These are banned:\n\n" + "".join(f"- item number {number}\n" for number in range(300)))
    assert len(items) > 4 and all(part.startswith("These are banned:\n- item") for part in items)
    body = "".join(f"    total += {number}\n" for number in range(300))
    *parts, last = texts(f"```\ndef add():\n{body}\ndef other():\n    pass\n```")
    assert len(parts) > 4 and all("def add():\n    total" in part for part in parts)
    assert last.startswith("def other():")


@settings(max_examples=60, derandomize=True)
@given(st.lists(st.sampled_from(PIECES), max_size=40))
def test_passages_and_windows_lose_no_word_stay_short_and_ignore_how_lines_end(pieces):
    first, *rest = "".join(pieces).split("@")
    text = first + "".join(f" w{number}w {piece}" for number, piece in enumerate(rest))
    passages = split(text)
    windows = entries(text, "note")
    for number in range(len(rest)):
        assert any(f"w{number}w" in passage.text for passage in passages)
        assert any(f"w{number}w" in window for window in windows)
    assert all(each.body.strip() and size_of(each.body) <= MAX_SIZE + 3 * MAX_CONTEXT_CHARS + 1 for each in passages)
    assert len(windows) == 1 or max(map(size_of, windows)) <= WINDOW_SIZE
    assert split("\ufeff" + text.replace("\n", " \r\n")) == passages


def test_an_edit_in_one_long_paragraph_changes_few_passages():
    rng = random.Random(0)
    sentences = [" ".join(f"w{rng.randrange(999)}" for _ in range(rng.randrange(5, 25))) + "." for _ in range(500)]
    before = split(" ".join(sentences))
    after = split(" ".join([*sentences[:3], "A new sentence here.", *sentences[3:]]))
    assert len(before) > 40 and len(set(after) - set(before)) <= 3


def test_words_match_across_endings_and_without_spaces():
    for asked, stored in [
        ("Refunded", "refunds"),
        ("пакетами", "Пакеты"),
        ("花生", "王先生对花生过敏"),
        ("コーヒー", "私はコーヒーが好きです"),
        ("กาแฟ", "ฉันชอบกาแฟมาก"),
        ("서울", "서울에서 만나요"),
        ("किताब", "यह किताब है"),
        ("zx4417", "订单ZX4417已发货"),
    ]:
        assert terms_of(asked) and terms_of(asked).keys() <= terms_of(stored).keys()
