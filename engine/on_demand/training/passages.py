"""Cuts the user's text into passages, and plants lookups in some."""

import random
import re
from typing import Any

_MAX_CHARS_PER_TOKEN = 12
_FACTS_PER_PASSAGE = 6
_THINGS = ["code", "key", "serial", "ticket", "password", "reference", "account", "order", "token", "address", "id"]
# How a fact is stated, and how it is asked for and given again.
_WORDINGS = [
    ("The {thing} of {name} is {value}.", "What is the {thing} of {name}? The {thing} of {name} is {value}."),
    ("Note that {name} has the {thing} {value}.", "As noted, {name} has the {thing} {value}."),
    ("{name} {thing}: {value}", "Q: Which {thing} belongs to {name}?\nA: {name} {thing}: {value}"),
    ('{name}_{thing} = "{value}"', 'assert {name}_{thing} == "{value}"'),
    ("Remember the {thing} for {name}, {value}.", "Earlier we were told the {thing} for {name}. It is {value}."),
    ("We gave {name} a {thing}, which is: {value}", "The {thing} that we gave {name} above is: {value}"),
]


def cut_passages(tokenizer: Any, text: str, count: int, length: int) -> list[list[int]]:
    """Up to `count` of `length` tokens each, spread evenly through the text. None overlaps another."""
    passages: list[list[int]] = []
    start = 0
    while start < len(text) and len(passages) < count:
        piece = text[start : start + length * _MAX_CHARS_PER_TOKEN]
        encoded = tokenizer(piece, truncation=True, max_length=length, return_offsets_mapping=True)
        is_whole = len(encoded.input_ids) == length
        passages += [encoded.input_ids] * is_whole
        num_chars = max(end for _, end in encoded.offset_mapping) if is_whole else len(piece)
        start += max(num_chars, len(text) // count, 1)
    return passages


def plant_lookups(tokenizer: Any, passage: list[int], window: int, rng: random.Random) -> list[int]:
    """State facts early in the passage, and repeat each once it has left the window.

    Most text seldom asks for something exact from far back, and that is the step which the head must never miss.
    """
    words = re.findall(r"[^\W\d_]{4,12}", tokenizer.decode(passage)) or _THINGS
    room = len(passage) - window
    inserts = []
    for _ in range(_FACTS_PER_PASSAGE):
        value = rng.choice(
            [
                str(rng.randrange(10 ** rng.randint(3, 9))),
                rng.randbytes(rng.randint(2, 6)).hex(),
                "-".join(rng.choices(words, k=2)),
            ]
        )
        fact = {"thing": rng.choice(_THINGS), "name": rng.choice(words), "value": value}
        stated = rng.randint(1, max(room // 3, 1))
        for place, wording in zip(
            (stated, stated + window + rng.randint(0, room // 3)), rng.choice(_WORDINGS), strict=True
        ):
            inserts.append((place, tokenizer.encode(f"\n{wording.format(**fact)}\n", add_special_tokens=False)))
    planted = list(passage)
    for place, tokens in sorted(inserts, reverse=True):
        planted[place:place] = tokens
    return planted[: len(passage)]
