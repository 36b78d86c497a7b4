"""Each message that docs/troubleshooting.md quotes is still one that the product prints."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PRODUCT = ("actors", "agents", "cli", "cluster", "engine", "kvpool", "memory", "storage")
HOLE = "\0"  # Where an f-string or `format` puts a value.
ENOUGH_CHARS = 15
# Between sentences; around the tags that carry a reason through Ray; and after a value that is a sentence itself.
BOUNDARY = re.compile(rf"(?<=\.) (?=[A-Z`{HOLE}])|</?reason>|(?<={HOLE}) (?=[A-Z][a-z])")


def sentences(text):
    return [each.removesuffix(".") for each in BOUNDARY.split(" ".join(text.split())) if each]


def strings(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.JoinedStr):
            yield "".join(part.value if isinstance(part, ast.Constant) else HOLE for part in node.values)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value.replace("{}", HOLE)


@pytest.fixture(scope="module")
def templates():
    """Each sentence of the source, as the pieces between its values."""
    texts = [text for folder in PRODUCT for path in (ROOT / folder).rglob("*.py") for text in strings(path)]
    for path in (ROOT / "Makefile", *(ROOT / "k8s/chart/templates").iterdir()):
        texts += re.findall(r'(?:echo|fail|fail \(printf) "(.*?)"', path.read_text().replace("%s", HOLE))
    return {tuple(sentence.split(HOLE)) for text in texts for sentence in sentences(text)}


def fits(sentence, pieces):
    """A template that is nearly all values would fit anything, and does not count."""
    is_telling = len("".join(pieces)) >= min(ENOUGH_CHARS, len(sentence) / 2)
    if not is_telling or not all(piece in sentence for piece in pieces):
        return False
    return re.fullmatch(".+".join(map(re.escape, pieces)), sentence) is not None


def unknown_sentences(message, templates):
    return [each for each in sentences(message) if not any(fits(each, pieces) for pieces in templates)]


def test_each_quoted_message_is_in_the_source(templates):
    messages = re.findall(r"^```text\n(.*?)^```", (ROOT / "docs/troubleshooting.md").read_text(), re.M | re.DOTALL)
    assert messages
    assert [sentence for message in messages for sentence in unknown_sentences(message, templates)] == []


def test_a_reworded_message_is_noticed(templates):
    message = "Another memplane uses /srv/state. Stop it, or choose another state_dir."
    assert unknown_sentences(message, templates) == ["Stop it, or choose another state_dir"]
