"""The `memplane memory` commands. Each imports what it needs when it runs."""

from pathlib import Path
from typing import Annotated

import typer

from memplane.cli.options import SERVER_HELP, LimitOption, command_group

memory = command_group(
    "Add to the agents' memory, search it, correct it and erase it.\n\n"
    "Each piece of memory is a capsule: a note, a document or a passage of one, a summary, or a workflow's finding. "
    f"Changing what the whole tenant shares needs the role `curate`. {SERVER_HELP}"
)
SubjectOption = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="The end user whose memory it is. By default, what the whole tenant shares."),
]


@memory.command("add")
def add_memory(
    items: Annotated[
        list[str],
        typer.Argument(
            help="Notes, each in quotes; files of text, Markdown, PDF, DOCX, HTML, reStructuredText, CSV or source "
            "code; or folders of those."
        ),
    ],
    subject: SubjectOption = None,
    trusted: Annotated[
        bool,
        typer.Option(
            "--trusted", help="You vouch for every word of it. It needs the role `curate`. By default, untrusted."
        ),
    ] = False,
) -> None:
    """Store notes and documents, and print their ids.

    Every file is checked before any is stored. Adding a file again corrects the passages that have changed. DOCX, HTML
    and reStructuredText need Pandoc.
    """
    from memplane.cli.memory import add

    add(items, subject, trusted)


@memory.command("list")
def list_memory(
    subject: SubjectOption = None,
    kind: Annotated[
        list[str] | None,
        typer.Option(
            help="Only this kind: note, document, passage, summary, finding or transcript. Repeat it for more. "
            "By default, all but passages and transcripts."
        ),
    ] = None,
    limit: LimitOption = 100,
) -> None:
    """List capsules, newest first."""
    from memplane.cli.memory import list_capsules

    list_capsules(subject, kind or [], limit)


@memory.command("search")
def search_memory(
    query: Annotated[str, typer.Argument(help="A question or some words, in quotes.")],
    subject: SubjectOption = None,
    limit: Annotated[int, typer.Option(min=1, max=100, help="The most matches to show.")] = 10,
) -> None:
    """Find capsules by their words and their meaning.

    It shows only those that are valid now, each with the file that it came from.
    """
    from memplane.cli.memory import search

    search(query, subject, limit)


@memory.command("correct")
def correct_memory(
    capsule_id: Annotated[str, typer.Argument(metavar="ID", help="The capsule's id.")],
    text: Annotated[str, typer.Argument(help="Its whole new text, in quotes.")],
    subject: SubjectOption = None,
    if_version: Annotated[
        int | None, typer.Option(min=1, help="Change it only if it is still at this version.")
    ] = None,
) -> None:
    """Replace a capsule's text with a new version.

    Summaries and replies that were made from the old text become stale, cached KV that holds it is purged, and tool
    calls that rest on it and have not been sent are denied.
    """
    from memplane.cli.memory import correct

    correct(capsule_id, text, subject, if_version)


@memory.command("forget")
def forget_memory(
    items: Annotated[
        list[str] | None,
        typer.Argument(help="Ids of capsules or sessions, or the paths of files or folders that were added."),
    ] = None,
    subject: SubjectOption = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show what it would erase, and erase nothing.")] = False,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask when it reaches beyond what you named.")] = False,
) -> None:
    """Erase memory for good, with all that was made from it.

    With --subject alone, it erases everything of that end user. With --subject and paths, it erases that user's
    documents. An id is given without --subject, and needs the role `curate`. A path works even if its file is gone.
    """
    from memplane.cli.memory import forget

    forget(items or [], subject, dry_run=dry_run, is_confirmed=yes)


@memory.command("export")
def export_memory(
    file: Annotated[Path, typer.Argument(help="The file to write. One that exists is replaced.")],
) -> None:
    """Save all your tenant's capsules as Parquet.

    The file has a row for each version of each capsule. It needs the role `curate`.
    """
    from memplane.cli.memory_archive import export_capsules

    export_capsules(file)


@memory.command("import")
def import_memory(
    file: Annotated[Path, typer.Argument(help="An export, or a table with `text` and any other of its columns.")],
) -> None:
    """Add capsules from a Parquet file.

    It passes over those that are there already, so an import that was cut short can be run again. It needs the role
    `curate`.
    """
    from memplane.cli.memory_archive import import_capsules

    import_capsules(file)
