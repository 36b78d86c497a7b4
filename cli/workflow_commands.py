"""The `memplane workflows` commands. Each imports what it needs when it runs."""

from typing import Annotated, Literal

import typer

from memplane.cli.options import SERVER_HELP, AfterOption, JsonLinesOption, JsonOption, LimitOption, command_group

workflows = command_group(f"List workflows, and decide the actions that wait for a person.\n\n{SERVER_HELP}")
Status = Literal["queued", "running", "waiting", "succeeded", "failed", "cancelled"]
IdArgument = Annotated[str, typer.Argument(metavar="ID", help="The workflow's id.")]
ActionArgument = Annotated[
    str | None, typer.Argument(metavar="ACTION", help="The action's id. Leave it out if only one action waits.")
]
SubjectOption = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="The end user whom the workflow concerns. A key with the role `approve` or `curate` need not give it.",
    ),
]


@workflows.command("list")
def list_workflows(
    status: Annotated[
        Status | None, typer.Option(help="Only those with this status. `waiting` finds what awaits approval.")
    ] = None,
    template: Annotated[str | None, typer.Option(metavar="NAME", help="Only those of this template.")] = None,
    subject: SubjectOption = None,
    limit: LimitOption = 20,
    after: AfterOption = None,
    as_json: JsonLinesOption = False,
) -> None:
    """List workflows, newest first."""
    from memplane.cli.workflows import list_workflows

    list_workflows({"status": status, "template": template, "subject": subject, "after": after}, limit, as_json=as_json)


@workflows.command("show")
def show_workflow(
    workflow_id: IdArgument,
    wait: Annotated[
        bool, typer.Option("--wait", help="First wait until it has ended, or waits for a person or its caller.")
    ] = False,
    steps: Annotated[bool, typer.Option("--steps", help="Also show what each agent answered.")] = False,
    subject: SubjectOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show a workflow, and what became of each of its actions."""
    from memplane.cli.workflows import show_workflow

    show_workflow(workflow_id, subject, wait=wait, steps=steps, as_json=as_json)


@workflows.command()
def approve(
    workflow_id: IdArgument,
    action_id: ActionArgument = None,
    digest: Annotated[
        str | None, typer.Option(help="Do not ask, and approve only if the call has this digest, which `show` prints.")
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask, and approve the call whatever it is.")] = False,
    subject: SubjectOption = None,
    as_json: JsonOption = False,
) -> None:
    """Approve a tool call that waits.

    It shows the call and asks you. Your approval holds for exactly that call, once, and the call must still pass its
    template and the policy. Outside a terminal, give --digest or --yes.

    It needs a key with the role `approve`, and not the key that submitted the workflow or the call.
    """
    from memplane.cli.approvals import Decision

    Decision(workflow_id, action_id, subject, as_json=as_json).approve(digest, is_confirmed=yes)


@workflows.command()
def reject(
    workflow_id: IdArgument,
    action_id: ActionArgument = None,
    reason: Annotated[
        str, typer.Option(show_default=False, help="Why, in up to 2,000 characters. The agents are told it.")
    ] = "",
    subject: SubjectOption = None,
    as_json: JsonOption = False,
) -> None:
    """Refuse a tool call that waits.

    The call is never sent, and the agents may plan another. It needs the same key as `approve`.
    """
    from memplane.cli.approvals import Decision

    Decision(workflow_id, action_id, subject, as_json=as_json).reject(reason)


@workflows.command()
def resolve(
    workflow_id: IdArgument,
    outcome: Annotated[
        Literal["executed", "failed"],
        typer.Option(help="Whether the tool's own records show that the call took effect."),
    ],
    action_id: Annotated[
        str | None, typer.Argument(metavar="ACTION", help="The action's id. Leave it out if only one is in doubt.")
    ] = None,
    subject: SubjectOption = None,
    as_json: JsonOption = False,
) -> None:
    """Record what became of a call whose outcome is not known.

    That is a call whose answer was lost (`in_doubt`), or one that was sent and reported an error (`failed`). Nothing
    is sent to the tool, and a workflow that has ended stays ended. It needs the same key as `approve`.
    """
    from memplane.cli.approvals import Decision

    Decision(workflow_id, action_id, subject, as_json=as_json).resolve(outcome)


@workflows.command()
def cancel(workflow_id: IdArgument, subject: SubjectOption = None) -> None:
    """Stop a workflow.

    No further call is sent, and calls that were already sent stand. It needs the role `use`.
    """
    from memplane.cli.workflows import cancel_workflow

    cancel_workflow(workflow_id, subject)
