"""What the benchmark asks: to continue real text, and to find facts hidden in it, after the manner of RULER."""

import random
import re
from pathlib import Path
from typing import Any, NamedTuple

from memplane.benchmarks.data import spread_cuts

_ADJECTIVES = ["brave", "quiet", "amber", "frozen", "gentle", "hollow", "rapid", "silver", "tidy", "wild"]
_NOUNS = ["otter", "lantern", "harbor", "meadow", "violin", "pebble", "falcon", "orchard", "teapot", "glacier"]
_KINDS = [(1, False), (3, False), (1, True)]  # How many facts are hidden, and whether they are words or numbers.


class Lookup(NamedTuple):
    prompt: list[int]
    answer: str


def lookups(tokenizer: Any, path: Path, text: str, count: int, length: int, window: int) -> list[Lookup]:
    """One needle, or one among three; a number, or words. Each lies outside the window of the answer.

    The wording is not among those that training plants.
    """

    def encode(part: str) -> list[int]:
        return tokenizer.encode(part, add_special_tokens=False)

    rng = random.Random(0)
    tasks = []
    for index, haystack in enumerate(spread_cuts(path, text, encode, count, length)):
        num_facts, is_words = _KINDS[index % len(_KINDS)]
        kind = "phrase" if is_words else "number"
        keys = [f"{a}-{b}" for a, b in zip(rng.sample(_ADJECTIVES, 3), rng.sample(_NOUNS, 3), strict=True)][:num_facts]
        values = [" ".join(rng.sample(_NOUNS, 3)) if is_words else str(rng.randrange(10**6, 10**7)) for _ in keys]
        for key, value in zip(keys, values, strict=True):
            place = rng.randrange(length - window)
            haystack[place:place] = encode(f"\nOne of the special magic {kind}s for {key} is: {value}.\n")
        question = f"\n\nWhat is the special magic {kind} for {keys[0]} mentioned in the provided text?"
        opening = f"A special magic {kind} is hidden in the following text. Memorize it.\n\n"
        message = {"role": "user", "content": opening + tokenizer.decode(haystack) + question}
        chat = tokenizer.apply_chat_template(
            [message], tokenize=False, add_generation_prompt=True, enable_thinking=False
        )
        tasks.append(Lookup(encode(f"{chat}One of the special magic {kind}s for {keys[0]}"), values[0]))
    return tasks


def is_found(reply: str, answer: str) -> bool:
    return re.search(rf"\b{re.escape(answer)}\b", reply) is not None
