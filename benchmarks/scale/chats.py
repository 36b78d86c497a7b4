"""Long conversations for the ingress to tokenise. Their text is the source of Python's own library."""

import random
import sysconfig
from pathlib import Path

from memplane.benchmarks.conversations import Message
from memplane.benchmarks.model_files import tokenizer_of
from memplane.benchmarks.overhead.random_model import TOKENIZER_MODEL
from memplane.benchmarks.scale.setting import MESSAGES_PER_REQUEST, NEW_TOKENS, PROMPT_TOKENS, SYSTEM_TOKENS

NUM_TURNS = (PROMPT_TOKENS - SYSTEM_TOKENS) // NEW_TOKENS
_SOURCE_CHARS = 1 << 20
_TEMPLATE_TOKENS = 10  # Around a turn's two messages.


class Chats:
    def __init__(self) -> None:
        files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
        self._text = "".join(path.read_text(errors="replace") for path in files)[:_SOURCE_CHARS]
        self._starts = [start for start, _ in tokenizer_of(TOKENIZER_MODEL).encode(self._text).offsets]

    def messages(self, conversation: str, num_turns: int = NUM_TURNS) -> list[Message]:
        """Each turn adds a reply and a question, NEW_TOKENS in all, to the one before."""
        rng = random.Random(conversation)
        messages = [{"role": "system", "content": self._passage(0, SYSTEM_TOKENS)}]
        for _ in range(num_turns):
            first = rng.randrange(len(self._starts) - NEW_TOKENS)
            question = self._passage(first, NEW_TOKENS - MESSAGES_PER_REQUEST - _TEMPLATE_TOKENS)
            messages.append({"role": "assistant", "content": self._passage(first // 2, MESSAGES_PER_REQUEST)})
            messages.append({"role": "user", "content": question})
        return messages

    def _passage(self, first: int, num_tokens: int) -> str:
        return self._text[self._starts[first] : self._starts[first + num_tokens]]
