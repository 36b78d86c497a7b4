"""`memplane run`: submits a workflow and follows it."""

import json
import time
from typing import Any

from memplane.cli.api import Api
from memplane.cli.output import CommandError, printable

POLL_PERIOD_S = 0.25


def run_template(template: str, task: str, parameters: list[str]) -> None:
    follow(Api.from_environment(), {"template": template, "task": task, "parameters": parse_parameters(parameters)})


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


def follow(api: Api, submission: dict[str, Any]) -> None:
    """Print each step and action as it is settled, and then the result. Ctrl-C cancels the workflow."""
    workflow = api.call("/v1/workflows", submission)
    try:
        _show(api, workflow)
    except KeyboardInterrupt:
        status = api.call(f"/v1/workflows/{workflow['id']}/cancel", {})["status"]
        raise CommandError(f"Interrupted. Workflow {workflow['id']} is {status}; calls already sent stand.") from None


def _show(api: Api, workflow: dict[str, Any]) -> None:
    shown: set[str] = set()
    while True:
        lines = {f"step {index}": _step_line(step) for index, step in enumerate(workflow["steps"])}
        for action in workflow["actions"]:
            if action["status"] != "pending":
                lines[f"{action['id']} {action['status']}"] = _action_line(action)
            if action["status"] == "awaiting_approval":
                route = f"/v1/workflows/{workflow['id']}/actions/{action['id']}/approve"
                lines[route] = f'  To approve it, POST {{"digest": "{action["digest"]}"}} to {route}'
        for name, line in lines.items():
            if name not in shown:
                shown.add(name)
                print(printable(line), flush=True)
        if workflow["status"] in ("succeeded", "failed", "cancelled"):
            break
        time.sleep(POLL_PERIOD_S)
        workflow = _read_again(api, workflow["id"])
    if workflow["status"] != "succeeded":
        raise CommandError(printable(f"Workflow {workflow['id']} {workflow['status']}. {workflow['error'] or ''}"))
    print(printable(f"Workflow {workflow['id']} succeeded. {workflow['result'] or ''}"), flush=True)


def _read_again(api: Api, workflow_id: str) -> dict[str, Any]:
    try:
        return api.call(f"/v1/workflows/{workflow_id}")
    except CommandError as error:
        raise CommandError(f"{error} Workflow {workflow_id} is kept, and goes on without this command.") from None


def _step_line(step: dict[str, Any]) -> str:
    where = f"replica {step['replica']} " if step["replica"] else ""
    reuse = f"{where}reused {step['cached_tokens']} of {step['prompt_tokens']} tokens"
    remark = step["flag"] or (step["problem"] and f"The answer {step['problem']}.") or ""
    return f"  {step['role']:<10} ({reuse}) {step['output']} {remark}".rstrip()


def _action_line(action: dict[str, Any]) -> str:
    call = f"{action['tool']} {json.dumps(action['arguments'], ensure_ascii=False)}"
    return f"  {action['status'].upper():<10} {call}" + (f": {action['reason']}" if action["reason"] else "")
