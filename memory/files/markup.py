"""Rewrites what Pandoc would drop from HTML and reStructuredText, and names what stays out."""

import re

_LOSSY_TAG = re.compile(r"<(/?)(figure|figcaption|main|textarea|nav)(?=[\s/>])", re.IGNORECASE)
_MAIN_ROLE = re.compile(r"""(<\w+\s[^<>]{0,500}?)\brole=["']?main\b["']?""", re.IGNORECASE)
_FRAME = re.compile(r"<(?:i?frame|object|embed)\s", re.IGNORECASE)
_DOMAIN = re.compile(r"(\.\. [a-z]+):([a-z]+::.*)")
_DOMAIN_MARK = "-memplane-domain-"
_STAR_MARK = "\ufdd0"  # No character. A star in a signature would be read as emphasis.
_INCLUDE = re.compile(r"^[ \t]*(?:\.\. (?:literal)?include::|:file:|:url:) +(\S+)", re.MULTILINE)
_FOOTNOTE = re.compile(r"^\.\. (\[[\w#*.-]+\])", re.MULTILINE)
_REFERENCE = re.compile(r"(\[[\w#*.-]+\])_")


def prepare_html(text: str) -> tuple[str, list[str]]:
    """Pandoc 2 keeps only the caption of a picture's figure, and Pandoc 3 only the main part of a page."""

    def division(tag: re.Match[str]) -> str:
        return '<div role="navigation"' if tag[0].lower() == "<nav" else f"<{tag[1]}div"

    left_out = ["what its frames embed"] if _FRAME.search(text) else []
    return _LOSSY_TAG.sub(division, _MAIN_ROLE.sub(r"\1", text)), left_out


def prepare_rst(text: str) -> tuple[str, list[str]]:
    """Pandoc takes a directive with a domain, such as `py:function`, for a comment."""
    cited = set(_REFERENCE.findall(text))
    left_out = [f"the included {name}" for name in _INCLUDE.findall(text)]
    left_out += [f"the uncited note {label}" for label in _FOOTNOTE.findall(text) if label not in cited]
    return _DOMAIN.sub(lambda line: line[1] + _DOMAIN_MARK + line[2].replace("*", _STAR_MARK), text), left_out


def restore_rst(text: str) -> str:
    return text.replace(_DOMAIN_MARK, ":").replace(_STAR_MARK, "*")
