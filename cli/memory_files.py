"""Reads the files that `memplane memory add` takes: text, Markdown and PDF."""

import io
import logging
import os
from pathlib import Path

from memplane.cli.output import CommandError, printable, progress
from memplane.memory.capsule import MAX_DOCUMENT_CHARS

SUFFIXES = (".txt", ".text", ".md", ".markdown", ".pdf")
MAX_FILE_BYTES = 64 << 20
MAX_PDF_PAGES = 5000


def files_under(folder: Path, suffixes: tuple[str, ...] = SUFFIXES) -> tuple[list[Path], int]:
    """Those of a known kind, and how many others there are. Hidden files and folders are left out."""

    def refuse(error: OSError) -> None:
        raise CommandError(f"{error.filename} cannot be listed: {error.strerror}. Check its permissions.")

    found = []
    for parent, folders, names in os.walk(folder, onerror=refuse):
        folders[:] = [name for name in folders if not name.startswith(".")]
        found += [Path(parent, name) for name in names if not name.startswith(".")]
    known = sorted(path for path in found if path.suffix.lower() in suffixes and path.is_file())
    return known, len(found) - len(known)


def read_document(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise CommandError(f"{path} cannot be read: {error.strerror}. Check its name and permissions.") from None
    if len(content) > MAX_FILE_BYTES:
        raise CommandError(f"{path} is larger than {MAX_FILE_BYTES >> 20} MiB. Split it.")
    text = _read_pdf(path, content) if content and path.suffix.lower() == ".pdf" else _decode(path, content)
    if not text.strip():
        raise CommandError(f"{path} is empty. Leave it out.")
    if len(text) > MAX_DOCUMENT_CHARS:
        raise CommandError(f"{path} has more than {MAX_DOCUMENT_CHARS:,} characters. Split it.")
    return text


def _decode(path: Path, content: bytes) -> str:
    try:
        if "\0" not in (text := content.decode("utf-8-sig")):
            return text
    except UnicodeDecodeError:
        pass
    raise CommandError(f"{path} is not UTF-8 text. Save it as UTF-8 text, Markdown or PDF.")


def _read_pdf(path: Path, content: bytes) -> str:
    from pypdf import PdfReader, errors

    logging.getLogger("pypdf").setLevel(logging.CRITICAL)
    pages, num_chars, scanned = [], 0, []
    try:
        if len((reader := PdfReader(io.BytesIO(content))).pages) > MAX_PDF_PAGES:
            raise CommandError(f"{path} has more than {MAX_PDF_PAGES} pages. Split it.")
        for number, page in enumerate(reader.pages, 1):
            pages.append(page.extract_text().encode(errors="replace").decode())
            scanned += [number] if not pages[-1].strip() and page.images else []
            if (num_chars := num_chars + len(pages[-1])) > MAX_DOCUMENT_CHARS:
                break
    except CommandError:
        raise
    except errors.FileNotDecryptedError:
        raise CommandError(f"{path} needs a password. Save a copy without one.") from None
    except Exception as error:  # noqa: BLE001 - pypdf lets many kinds through from a damaged file.
        raise CommandError(f"{path} is not a readable PDF ({type(error).__name__}). Save it again.") from None
    if not (text := "\n\n".join(pages)).strip():
        raise CommandError(f"{path} has no text; it may be a scan. Run it through OCR first.")
    if scanned:
        progress(
            printable(f"Warning: {len(scanned)} page(s) of {path} have pictures but no text, from page {scanned[0]}.")
        )
    return text
