"""The windows of a text. Each is embedded alone, so that what stands late in a long text is found as well."""

from itertools import dropwhile

from memplane.memory.passages import sentences, size_of

WINDOW_SIZE = 300
WHOLE_NOTE_SIZE = 2 * WINDOW_SIZE
QUERY_HEAD_CHARS = 1000
QUERY_TAIL_CHARS = 3000


def embedded_texts(text: str, kind: str) -> list[str]:
    """A capsule's embedding is the vectors of these, end to end: those of its entries first."""
    has_details = kind == "passage" and size_of(text) > WINDOW_SIZE
    details = _windows(_without_headings(text)) if has_details else []
    return [*entries(text, kind), *(details if len(details) > 1 else ())]


def entries(text: str, kind: str) -> list[str]:
    """What an index holds of a capsule. A passage is about one thing, and a long note may be about many."""
    return [text] if kind == "passage" or size_of(text) <= WHOLE_NOTE_SIZE else _windows(text)


def query_windows(text: str) -> list[str]:
    """A long message most often asks its question first or last, so those sentences are also windows of their own."""
    if size_of(text) <= WINDOW_SIZE:
        return [text]
    if len(text) > QUERY_HEAD_CHARS + QUERY_TAIL_CHARS:
        text = f"{text[:QUERY_HEAD_CHARS]}\n{text[-QUERY_TAIL_CHARS:]}"
    units = [each.strip() for line in text.splitlines() for each in sentences(line, WINDOW_SIZE) if each.strip()]
    return list(dict.fromkeys([*units[:1], *_windows(text), *units[-1:]]))


def _without_headings(text: str) -> str:
    return "\n".join(dropwhile(lambda line: line.startswith("#"), text.split("\n")))


def _windows(text: str) -> list[str]:
    windows = [""]
    for sentence in sentences(text, WINDOW_SIZE):
        if size_of(windows[-1] + sentence) > WINDOW_SIZE:
            windows.append("")
        windows[-1] += sentence
    return [window.strip() for window in windows if window.strip()] or [text]
