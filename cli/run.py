"""`memplane run`: submits a workflow and follows it."""

import json
import time
from typing import Any

from memplane.cli.api import Api, route
from memplane.cli.output import CommandError, printable
from memplane.cli.workflow_words import ENDED, action_line, ending_line, next_command, step_line

POLL_PERIOD_S = 0.25


def run_template(
    template: str, task: str, parameters: list[str], calls: list[str], subject: str | None, *, detach: bool
) -> None:
    if not calls and not task.strip():
        raise CommandError("There is nothing to do. Give a TASK for the agents, or calls of your own with --call.")
    submission = {
        "template": template,
        "task": task,
        "parameters": parse_parameters(parameters),
        "actions": [parse_call(call) for call in calls] or None,
        "subject": subject,
    }
    api = Api.from_environment()
    workflow = api.call("/v1/workflows", submission)
    if detach:
        return print(printable(workflow["id"]))
    try:
        _follow(api, workflow)
    except KeyboardInterrupt:
        status = api.call(route("workflows", workflow["id"], "cancel", subject=subject), {})["status"]
        raise CommandError(f"Interrupted. Workflow {workflow['id']} is {status}; calls already sent stand.") from None


def parse_parameters(words: list[str]) -> dict[str, Any]:
    parameters: dict[str, Any] = {}
    for word in words:
        left, equals, value = word.partition("=")
        name = left.removesuffix(":")
        if not name or not equals or name in parameters:
            raise CommandError(f"-p {printable(word)} is not a new NAME=VALUE. Give each parameter once, in that form.")
        try:
            parameters[name] = value if name == left else json.loads(value)
        except ValueError:
            raise CommandError(f"-p {printable(word)} is not JSON after `:=`. For text, write {name}=VALUE.") from None
    return parameters


def parse_call(word: str) -> dict[str, Any]:
    tool, _, text = word.partition("=")
    try:
        arguments = json.loads(text)
    except ValueError:
        arguments = None
    if not tool or not isinstance(arguments, dict):
        example = """--call 'notes.read_ticket={"ticket": "T-1001"}'"""
        raise CommandError(f"--call {printable(word)} is not TOOL=JSON, with a JSON object. Write it as {example}.")
    return {"tool": tool, "arguments": arguments}


def _follow(api: Api, workflow: dict[str, Any]) -> None:
    """Print each step and action as it is settled, and then the outcome."""
    shown: set[str] = set()
    while True:
        lines = {f"step {index}": step_line(step) for index, step in enumerate(workflow["steps"])}
        for action in workflow["actions"]:
            if action["status"] != "pending":
                lines[f"{action['id']} {action['status']}"] = action_line(action)
            if command := next_command(workflow, action):
                lines[command] = command
        for name, line in lines.items():
            if name not in shown:
                shown.add(name)
                print(printable(f"  {line}"), flush=True)
        if workflow["status"] in ENDED:
            break
        time.sleep(POLL_PERIOD_S)
        workflow = _read_again(api, workflow)
    if workflow["status"] != "succeeded":
        raise CommandError(printable(ending_line(workflow)))
    print(printable(ending_line(workflow)), flush=True)


def _read_again(api: Api, workflow: dict[str, Any]) -> dict[str, Any]:
    try:
        return api.call(route("workflows", workflow["id"], subject=workflow["subject"]))
    except CommandError as error:
        raise CommandError(f"{error} Workflow {workflow['id']} is kept, and goes on without this command.") from None
