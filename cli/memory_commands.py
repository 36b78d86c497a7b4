"""The `memplane memory` commands. Each imports what it needs when it runs."""

from pathlib import Path
from typing import Annotated

import typer

memory = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="The capsules at MEMPLANE_URL.")
SubjectOption = Annotated[str | None, typer.Option(help="The end user whom it concerns.")]
ParquetArgument = Annotated[Path, typer.Argument(help="A Parquet file.")]


@memory.command("add")
def add_memory(
    items: Annotated[
        list[str], typer.Argument(help="Documents, tables or source files; folders; or notes, in quotes.")
    ],
    subject: SubjectOption = None,
    trusted: Annotated[bool, typer.Option("--trusted", help="You vouch for every word of it.")] = False,
) -> None:
    """Store notes and documents. Adding a file again corrects what has changed."""
    from memplane.cli.memory import add

    add(items, subject, trusted)


@memory.command("list")
def list_memory(
    subject: SubjectOption = None,
    kind: Annotated[list[str] | None, typer.Option(help="note, document, passage, summary or finding.")] = None,
    limit: Annotated[int, typer.Option(min=1, max=100_000)] = 100,
) -> None:
    """List capsules, newest first. A document stands for its passages."""
    from memplane.cli.memory import list_capsules

    list_capsules(subject, kind or [], limit)


@memory.command("search")
def search_memory(
    query: str, subject: SubjectOption = None, limit: Annotated[int, typer.Option(min=1, max=100)] = 10
) -> None:
    """List the valid capsules that bear on a query, by words and by meaning, with their sources."""
    from memplane.cli.memory import search

    search(query, subject, limit)


@memory.command("correct")
def correct_memory(
    capsule_id: Annotated[str, typer.Argument(metavar="ID")],
    text: str,
    subject: SubjectOption = None,
    if_version: Annotated[int | None, typer.Option(min=1, help="Refuse if it is at another version.")] = None,
) -> None:
    """Replace a capsule's text. All that was derived from it goes stale, and its KV is purged."""
    from memplane.cli.memory import correct

    correct(capsule_id, text, subject, if_version)


@memory.command("forget")
def forget_memory(
    items: Annotated[
        list[str] | None, typer.Argument(help="Ids, or the paths of files or folders that were added.")
    ] = None,
    subject: SubjectOption = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show what it would take.")] = False,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask when it reaches beyond what you named.")] = False,
) -> None:
    """Erase capsules, documents, or all of a subject's, with all that was derived from them. It cannot be undone."""
    from memplane.cli.memory import forget

    forget(items or [], subject, dry_run=dry_run, is_confirmed=yes)


@memory.command("export")
def export_memory(file: ParquetArgument) -> None:
    """Write the tenant's capsules, with their history."""
    from memplane.cli.memory_archive import export_capsules

    export_capsules(file)


@memory.command("import")
def import_memory(file: ParquetArgument) -> None:
    """Add the capsules of an export, or of a table with `text` and any other of its columns."""
    from memplane.cli.memory_archive import import_capsules

    import_capsules(file)
