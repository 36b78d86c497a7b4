"""The terms by which a text is matched: stems, or pairs of characters in scripts that put no space between words.

A word's script chooses its stemmer: English, Russian, Greek, Arabic or Hindi.
"""

import unicodedata
from collections import Counter
from functools import lru_cache

import regex
import Stemmer

MAX_WORD_CHARS = 64
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\u30fc\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
_RUN = regex.compile(rf"[[{_UNSPACED}]&&\w]+|[\w--[_{_UNSPACED}]]+", regex.V1)
_IS_UNSPACED = regex.compile(rf"[{_UNSPACED}]").match
_IS_HAN = regex.compile(r"\p{Han}").match
_IDENTIFIER = regex.compile(r"(?<![A-Za-z0-9])[A-Za-z]*+[0-9][A-Za-z0-9]*")
_LANGUAGES = {"LATIN": "english", "CYRILLIC": "russian", "GREEK": "greek", "ARABIC": "arabic", "DEVANAGARI": "hindi"}


# Documents seldom ask or say "I", so by rarity alone these would count as much as a question's subject.
_ASKING = (
    "i me my we our you your what which who when where why how do does did can could should would may am is are was "
    "be have has there it this that s t a an the to of in on for with and or if so "
    "я мне меня мой мы что какой какая какие каком который кто когда где куда откуда почему зачем как чем сколько "
    "ли можно чтобы это такое есть и в на с у по из для а о"  # noqa: RUF001
)
_ASKING_UNSPACED = regex.compile("为什么|什么|怎么样?|怎样|如何|哪[个些里儿种]?|多少|有没有|是否|[我你吗呢吧的了是]")
UNSPACED_WEIGHT = 0.4  # A word of two characters gives three terms or more.


def asked_terms(text: str) -> dict[str, float]:
    """Those of a question, each with its weight."""
    terms = terms_of(_ASKING_UNSPACED.sub(" ", text)).keys() - _ASKING_TERMS or terms_of(text).keys()
    return {term: UNSPACED_WEIGHT if _IS_UNSPACED(term) else 1.0 for term in terms}


def identifiers(text: str) -> set[str]:
    """Such as an order's number. A year or an amount is too common."""
    return {word.lower() for word in _IDENTIFIER.findall(text) if len(word) >= 5}


def terms_of(text: str) -> Counter[str]:
    terms: list[str] = []
    for chunk in unicodedata.normalize("NFKC", text).casefold().split():
        terms += _remembered(chunk) if len(chunk) <= MAX_WORD_CHARS else _terms(chunk)
    return Counter(terms)


def _terms(chunk: str) -> list[str]:
    terms = []
    for run in _RUN.findall(chunk):
        if _IS_UNSPACED(run):
            terms += [run[at : at + 2] for at in range(len(run) - 1)]
            terms += filter(_IS_HAN, run) if len(run) > 1 else run
        else:
            language = _LANGUAGES.get(unicodedata.name(run[0], "").partition(" ")[0])
            is_word = language and len(run) <= MAX_WORD_CHARS
            terms.append(Stemmer.Stemmer(language, 0).stemWord(run) if is_word else run)  # No thread may share one.
    return terms


_remembered = lru_cache(1 << 16)(_terms)
_ASKING_TERMS = frozenset(terms_of(_ASKING))
