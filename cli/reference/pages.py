"""The pages of docs/reference. Each is written by hand, but for the part between its two markers."""

from pathlib import Path

from memplane.cli.reference import commands, configuration, metrics, routes

PAGES = {
    "commands.md": commands.blocks,
    "configuration.md": configuration.blocks,
    "metrics.md": metrics.blocks,
    "routes.md": routes.blocks,
}
BEGIN = "<!-- `make reference` writes what follows from the code. Make your change there. -->"
END = "<!-- The end of what `make reference` writes. -->"


def regenerated(path: Path) -> str:
    """The page's text, as the code now gives it."""
    head, rest = path.read_text(encoding="utf-8").split(BEGIN)
    tail = rest.split(END)[1]
    return head + "\n\n".join([BEGIN, *PAGES[path.name](), END]) + tail
