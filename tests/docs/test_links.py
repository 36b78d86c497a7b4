"""Every link within the repository leads somewhere, and every file that the docs cite exists."""

import re
from collections import Counter
from functools import cache
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

from memplane.cli.reference.markdown import anchor

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
FOLDERS = (
    *("actors", "agents", "benchmarks", "cli", "cluster", "engine", "kernels", "kvpool", "memory", "storage", "wire"),
    *(".ci", "docs", "examples", "k8s", "tests"),
)
# Such as cluster/http/, cli/*.py or tests/conftest.py::tiny_model. A word in capitals stands for the reader's own name.
CITED_PATH = re.compile(rf"((?:{'|'.join(map(re.escape, FOLDERS))})/[\w./*-]*)(?:::?[\w.]+)?")
PLACEHOLDER = re.compile(r"(?<![A-Za-z])(?!README)[A-Z]{3,}")
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


@cache
def blocks(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text())


def spans(page):
    return [span for block in blocks(page) for span in block.children or ()]


def anchors(page):
    """As GitHub makes them: a heading that repeats gets -1, -2 and so on."""
    seen = Counter()
    found = set()
    for opening, inline in zip(blocks(page), blocks(page)[1:], strict=False):
        if opening.type == "heading_open":
            name = anchor("".join(span.content for span in inline.children))
            found.add(f"{name}-{seen[name]}" if seen[name] else name)
            seen[name] += 1
    return found


def broken_links(page):
    targets = [span.attrs.get("href") or span.attrs.get("src") for span in spans(page)]
    for token in (*blocks(page), *spans(page)):
        if token.type in ("html_block", "html_inline"):
            targets += re.findall(r'(?:href|src|srcset)="(.*?)"', token.content)
    broken = []
    for target in filter(None, targets):
        url = urlsplit(target)
        if url.scheme:
            continue
        path = page.parent / unquote(url.path) if url.path else page
        needs_heading = url.fragment and path.suffix == ".md"
        if not path.exists() or (needs_heading and unquote(url.fragment) not in anchors(path)):
            broken.append(target)
    return broken


def missing_files(page):
    cited = (CITED_PATH.fullmatch(span.content) for span in spans(page) if span.type == "code_inline")
    paths = [match[1] for match in cited if match and not PLACEHOLDER.search(match[1])]
    return [path for path in paths if not any(ROOT.glob(path.rstrip("/")))]


@each_page
def test_every_relative_link_resolves(page):
    assert broken_links(page) == []


@each_page
def test_every_cited_file_exists(page):
    assert missing_files(page) == []


def test_the_checks_find_what_is_broken(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# The `pool.disks[]` key\n\n# Again\n\n# Again\n\n"
        "[a](#the-pooldisks-key) [b](page.md#again-1) [c](https://example.com/x#y) `cli/main.py` `tests/NAME.py`\n\n"
        '| x |\n|---|\n| [d](#gone) ![e](gone.png) `cli/gone.py` <img src="gone.svg"> |\n\n'
        "```\n[f](not-a-link.md)\n```\n"
    )
    assert broken_links(page) == ["#gone", "gone.png", "gone.svg"]
    assert missing_files(page) == ["cli/gone.py"]
