"""Takes <think> and <scratch> spans out of a reply as it arrives, and unwraps <final>."""

import re
from collections.abc import Sequence

from memplane.engine.connector.options import ScopeStartTokens

HIDDEN = ("think", "scratch")
_TAGS = [f"<{slash}{name}>" for name in (*HIDDEN, "final") for slash in ("", "/")]
_TAG = re.compile(f"({'|'.join(_TAGS)})")
_HALF_TAGS = {tag[:length] for tag in _TAGS for length in range(1, len(tag))}


class Scopes:
    def __init__(self, prompt_end: str = "", *, everywhere: bool = False) -> None:
        """Without `everywhere`, only a <think> span that opens the reply is one. Some chat templates open it."""
        self._everywhere = everywhere
        self._open = [name for name in HIDDEN if prompt_end.rstrip().endswith(f"<{name}>")]
        self.has_hidden = bool(self._open)
        self._held = ""
        self._has_shown = False

    def feed(self, text: str) -> str:
        """What may be shown. It holds back what could be the start of a tag."""
        text = self._held + text
        start = text.rfind("<")
        text, self._held = (text[:start], text[start:]) if text[start:] in _HALF_TAGS else (text, "")
        return "".join(map(self._take, _TAG.split(text)))

    def end(self) -> str:
        """A scope that was never closed stays hidden. With `everywhere`, so does what is clearly half a tag."""
        return "" if self._everywhere and len(self._held) > 2 else self._take(self._held)

    def _take(self, piece: str) -> str:
        if not self._is_tag(piece):
            piece = "" if self._open else piece if self._has_shown or not self.has_hidden else piece.lstrip()
            self._has_shown |= bool(piece.strip())
            return piece
        if (name := piece.strip("</>")) in HIDDEN and self._open[:1] in ([], [name]):
            self.has_hidden = True
            self._open = self._open[:-1] if "/" in piece else [*self._open, name]
        return ""

    def _is_tag(self, piece: str) -> bool:
        if self._everywhere:
            return piece in _TAGS
        if self._open:
            return piece == f"</{self._open[0]}>"
        return piece == "<think>" and not self.has_hidden and not self._has_shown


def find_openers(vocabulary: Sequence[str]) -> ScopeStartTokens:
    """It errs towards too many. A false one costs only the reuse of the reply's rest."""
    tags = [f"<{name}>" for name in HIDDEN]
    halves = tuple(tag[:length] for tag in tags for length in range(2, len(tag)))
    whole = []
    heads = []
    tails = []
    for token, text in enumerate(vocabulary):
        if text.endswith(halves) or any(tag in text for tag in tags):
            whole.append(token)
        if text.endswith("<"):
            heads.append(token)
        if text and any(tag[1:].startswith(text) or text.startswith(tag[1:]) for tag in tags):
            tails.append(token)
    return ScopeStartTokens(whole, heads, tails)
