"""The prompts of `bench overhead`. Their text is made up, and is the same in every run."""

import random

from tokenizers import Tokenizer

from memplane.benchmarks.conversations import Message

HISTORY_MESSAGES = 30
MESSAGE_CHARS = 1000
_NUM_WORDS = 4000


def short_prompt(number: int) -> list[Message]:
    return [{"role": "user", "content": f"{number}. Tell me a little about the sea."}]


def agent_history(tokenizer: Tokenizer) -> list[Message]:
    """Words as varied as those of prose, among numbers and punctuation: the tokenizer's work depends on both."""
    pieces = (tokenizer.decode([token]) for token in range(tokenizer.get_vocab_size()))
    words = [piece for piece in pieces if piece.startswith(" ") and piece[1:].isalpha()][:_NUM_WORDS]
    # Zipf's law, with the offset that gives about the 3.9 characters to a token of the MLPerf agents' reasoning.
    frequencies = [1 / (rank + 3) for rank in range(1, len(words) + 1)]
    rng = random.Random(0)

    def text() -> str:
        sentences = ""
        while len(sentences) < MESSAGE_CHARS:
            sentences += "".join(rng.choices(words, frequencies, k=rng.randint(8, 24)))
            sentences += rng.choice((".", ",", ":\n", f" {rng.randrange(100)}."))
        return sentences[:MESSAGE_CHARS]

    return [{"role": "assistant" if turn % 2 else "user", "content": text()} for turn in range(HISTORY_MESSAGES)]
