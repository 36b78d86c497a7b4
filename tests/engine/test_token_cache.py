import functools

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiny_models import SMALL

from memplane.engine.download import model_folder
from memplane.engine.protocols import token_cache
from memplane.engine.protocols.token_cache import TokenCache

PARTS = ["<|im_start|>", "<|im_end|>", "<|im_", "end|>", "<", " ", "  ", "\n", "é", "e\u0301", "12", "word " * 60]


@functools.cache
def tokenizer(kind):
    from tokenizers import AddedToken, normalizers, pre_tokenizers
    from transformers import AutoTokenizer

    made = AutoTokenizer.from_pretrained(model_folder(SMALL))
    if kind == "marks its first word":  # As SentencePiece does.
        made.backend_tokenizer.normalizer = normalizers.NFKC()
        made.backend_tokenizer.pre_tokenizer = pre_tokenizers.Metaspace("Ġ", "first")
    made.add_tokens(
        {
            "strips before": [AddedToken("<|im_end|>\n", lstrip=True, normalized=False)],
            "strips after": [AddedToken("<|im_end|>\n", rstrip=True, normalized=False)],
            "overlaps": [AddedToken(" <|im_", normalized=False)],
        }.get(kind, [])
    )
    return made


class Counting:
    def __init__(self):
        self.num_chars = 0

    def __getattr__(self, name):
        return getattr(tokenizer("plain"), name)

    def __call__(self, texts, **options):
        self.num_chars += sum(map(len, texts))
        return tokenizer("plain")(texts, **options)


def chat(num_turns):
    return "".join(f"<|im_start|>user\n{f'Turn {n}. ' * 100}<|im_end|>\n" for n in range(num_turns))


@pytest.mark.parametrize("kind", ["plain", "marks its first word", "strips before", "strips after", "overlaps"])
@given(parts=st.lists(st.sampled_from(PARTS), min_size=10, max_size=40))
def test_a_growing_prompt_has_the_tokens_that_it_has_whole(kind, parts):
    cache = TokenCache(tokenizer(kind))
    for end in (0, len(parts) // 2, len(parts)):
        text = "word " * 60 + "".join(parts[:end])
        assert cache.encode("", text) == tokenizer(kind).encode(text, add_special_tokens=False)


def test_only_the_new_turn_is_tokenised_and_only_within_a_scope():
    (cache := TokenCache(counting := Counting())).encode("acme", chat(20))
    counting.num_chars = 0
    cache.encode("acme", chat(21))
    assert 0 < counting.num_chars < len(chat(2))
    counting.num_chars = 0
    cache.encode("globex", chat(21))
    assert counting.num_chars == len(chat(21))


def test_the_oldest_pieces_make_way(monkeypatch):
    monkeypatch.setattr(token_cache, "MAX_TOKENS", 3000)
    cache = TokenCache(counting := Counting())
    for scope in [*"abcdefgh", "h"]:
        cache.encode(scope, chat(2))
    assert counting.num_chars == 8 * len(chat(2))
    cache.encode("a", chat(2))
    assert counting.num_chars == 9 * len(chat(2))
