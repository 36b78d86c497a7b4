"""Finds and reads the files that commands take."""

import os
from pathlib import Path

from memplane.cli.output import CommandError, printable, progress
from memplane.memory.files import reading
from memplane.memory.files.errors import UnreadableFile

SUFFIXES = (*reading.TEXT_SUFFIXES, ".pdf")
"""Of plain documents."""
_GENERATED = ("node_modules", "__pycache__", "site-packages")


def files_under(folder: Path, suffixes: tuple[str, ...]) -> tuple[list[Path], dict[Path, str]]:
    """Those with these endings; and the files and folders that are left out, each with the reason."""

    def refuse(error: OSError) -> None:
        raise CommandError(f"{error.filename} cannot be listed: {error.strerror}. Check its permissions.")

    known = []
    left_out = {}
    for parent, folders, names in os.walk(folder, onerror=refuse):
        for path in (Path(parent, name) for name in (*folders, *names)):
            if reason := _why_left_out(path, suffixes):
                left_out[path] = reason
            elif path.is_file():
                known.append(path)
        folders[:] = [name for name in folders if Path(parent, name) not in left_out]
    return sorted(known), dict(sorted(left_out.items()))


def _why_left_out(path: Path, suffixes: tuple[str, ...]) -> str | None:
    if path.name.startswith((".", "~$")):  # Word's locks begin with the second.
        return "is hidden."
    if path.is_dir():
        if path.is_symlink():
            return "is a link to a folder."
        return "holds installed or generated files." if path.name in _GENERATED else None
    if not path.is_file():
        return "is not a regular file."
    return None if path.suffix.lower() in suffixes else "is not of a known kind."


def read_document(path: Path) -> str:
    try:
        text, left_out = reading.read(path)
    except UnreadableFile as error:
        raise CommandError(printable(f"{path} {error}")) from None
    for part in left_out:
        progress(printable(f"Warning: {path} is read without {part}."))
    return text
