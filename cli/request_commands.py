"""The `memplane requests` commands. Each imports what it needs when it runs."""

from typing import Annotated, Literal

import typer

from memplane.cli.options import SERVER_HELP, AfterOption, JsonLinesOption, JsonOption, LimitOption, command_group

requests = command_group(
    "Find out why a model request was slow.\n\n"
    f"The server keeps a record of each tenant's last 1,000 requests, without their text. {SERVER_HELP}"
)
SubjectOption = Annotated[
    str | None,
    typer.Option(
        metavar="NAME", help="The end user whom the request concerns. A key with the role `curate` need not give it."
    ),
]


@requests.command("list")
def list_requests(
    slowest: Annotated[bool, typer.Option("--slowest", help="List the slowest first, and not the newest.")] = False,
    status: Annotated[
        Literal["succeeded", "failed", "cancelled"] | None, typer.Option(help="Only those that ended in this way.")
    ] = None,
    model: Annotated[str | None, typer.Option(metavar="NAME", help="Only those for this model.")] = None,
    session: Annotated[str | None, typer.Option(metavar="ID", help="Only the turns of this session.")] = None,
    miss: Annotated[
        str | None,
        typer.Option(metavar="CAUSE", help="Only those whose reuse stopped for this cause, such as diverged."),
    ] = None,
    subject: SubjectOption = None,
    limit: LimitOption = 20,
    after: AfterOption = None,
    as_json: JsonLinesOption = False,
) -> None:
    """List recent requests, with their times and their reuse."""
    from memplane.cli.requests import list_requests

    filters = {"status": status, "model": model, "session": session, "miss": miss, "subject": subject, "after": after}
    list_requests(filters, limit, slowest=slowest, as_json=as_json)


@requests.command("show")
def show_request(
    request_id: Annotated[
        str | None,
        typer.Argument(metavar="ID", help="The `x-request-id` header of its reply. By default, the newest request."),
    ] = None,
    subject: SubjectOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show where a request's time went, and why it reused no more.

    A request has a record once it has ended.
    """
    from memplane.cli.requests import show_request

    show_request(request_id, subject, as_json=as_json)
