"""`memplane workflows list`, `show` and `cancel`."""

import json
import time
from itertools import islice
from typing import Any

from memplane.cli.api import Api, route
from memplane.cli.output import exact_json, local_time, print_fields, print_table, printable, progress
from memplane.cli.run import POLL_PERIOD_S
from memplane.cli.workflow_words import ENDED, Json, call_words, count_actions, ending_line, next_command, step_line

SHOWN_CHARS = 300


def list_workflows(filters: dict[str, str | None], limit: int, *, as_json: bool) -> None:
    found = list(islice(Api.from_environment().listed("workflows", **filters), limit + 1))
    if as_json:
        for workflow in found[:limit]:
            print(json.dumps(workflow))
    elif found:
        rows = [
            (w["id"], w["outcome"], w["template"], w["subject"] or "", local_time(w["created_at"]), count_actions(w))
            for w in found[:limit]
        ]
        print_table(("Id", "Outcome", "Template", "Subject", "Submitted", "Actions"), rows, whole=("Id",))
    else:
        progress("There is no such workflow. Start one with `memplane run`, or give --subject.")
    if len(found) > limit:
        progress(printable(f"There are more. Raise --limit, or add --after {found[limit - 1]['id']}."))


def show_workflow(workflow_id: str, subject: str | None, *, wait: bool, steps: bool, as_json: bool) -> None:
    api = Api.from_environment()
    workflow = api.call(route("workflows", workflow_id, subject=subject))
    if wait:
        workflow = wait_for(api, workflow)
    if as_json:
        return print(json.dumps(workflow, indent=2))
    print_workflow(workflow)
    for action in workflow["actions"]:
        print_action(action)
        if command := next_command(workflow, action):
            print(printable(f"  {command}"))
    if steps and workflow["steps"]:
        print("\nSteps")
        for step in workflow["steps"]:
            print(printable(f"  {step_line(step)}"))
    if workflow["status"] in ENDED:
        print(f"\n{printable(ending_line(workflow))}")


def cancel_workflow(workflow_id: str, subject: str | None) -> None:
    workflow = Api.from_environment().call(route("workflows", workflow_id, "cancel", subject=subject), {})
    print(printable(ending_line(workflow)))


def wait_for(api: Api, workflow: Json) -> Json:
    """Until it has ended, or waits for a person or its caller."""
    while workflow["status"] not in (*ENDED, "waiting"):
        time.sleep(POLL_PERIOD_S)
        workflow = api.call(route("workflows", workflow["id"], subject=workflow["subject"]))
    return workflow


def print_workflow(workflow: Json) -> None:
    submitter = f" by {workflow['submitted_by']}" if workflow["submitted_by"] else ""
    print_fields(
        {
            "Workflow": workflow["id"],
            "Outcome": workflow["outcome"] + (", and its text is erased" if workflow["erased"] else ""),
            "Template": workflow["template"],
            "Parameters": exact_json(workflow["parameters"]) if workflow["parameters"] else None,
            "Task": _shortened(workflow["task"]),
            "Subject": workflow["subject"],
            "Submitted": local_time(workflow["created_at"]) + submitter,
        }
    )


def print_action(action: Json) -> None:
    """The call is never cut short, since a person may approve it from this."""
    is_waiting = action["status"] == "awaiting_approval"
    result: Any = action["result"]
    print(f"\nAction {printable(action['id'])}")
    print_fields(
        {
            "Call": call_words(action),
            "Status": action["status"],
            "Reason": action["reason"],
            "Result": None if result is None else _shortened(exact_json(result)),
            "Approved by": action["approved_by"],
            "Caution": "Whoever wrote it may have read untrusted text." if is_waiting and action["untrusted"] else None,
            "Expires": local_time(action["expires_at"]) if is_waiting and action["expires_at"] else None,
            "Digest": action["digest"] if is_waiting else None,
        },
        indent="  ",
    )


def _shortened(text: str) -> str:
    left = len(text) - SHOWN_CHARS
    return f"{text[:SHOWN_CHARS]}... ({left} more characters; see --json)" if left > 0 else text
