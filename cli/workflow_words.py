"""Workflows, steps and actions, in words."""

import shlex
from collections import Counter
from collections.abc import Mapping
from typing import Any

from memplane.cli.output import counted, exact_json

ENDED = ("succeeded", "failed", "cancelled")
Json = Mapping[str, Any]


def call_words(action: Json) -> str:
    return f"{action['tool']} {exact_json(action['arguments'])}"


def action_line(action: Json) -> str:
    reason = f": {action['reason']}" if action["reason"] else ""
    return f"{action['status'].upper():<10} {call_words(action)}{reason}"


def step_line(step: Json) -> str:
    where = f"replica {step['replica']} " if step["replica"] else ""
    reuse = f"{where}reused {step['cached_tokens']} of {step['prompt_tokens']} tokens"
    remark = step["flag"] or (step["problem"] and f"The answer {step['problem']}.") or ""
    return f"{step['role']:<10} ({reuse}) {step['output']} {remark}".rstrip()


def count_actions(workflow: Json) -> str:
    """Such as "1 executed, 2 denied"."""
    counts = Counter(action["status"].replace("_", " ") for action in workflow["actions"])
    return ", ".join(f"{count} {status}" for status, count in counts.items())


def ending_line(workflow: Json) -> str:
    """Of one that has ended. It can succeed although an action was denied, and its agents' report may not say so."""
    name = f"Workflow {workflow['id']}"
    if workflow["status"] != "succeeded":
        ending = "failed" if workflow["status"] == "failed" else "was cancelled"
        return f"{name} {ending}. {workflow['error'] or ''}".rstrip()
    if workflow["outcome"] == "succeeded":
        words = f"{name} succeeded."
    else:
        actions = counted(len(workflow["actions"]), "action")
        words = f"{name} ended, but not every action ran. Of {actions}: {count_actions(workflow)}."
    return f"{words} The agents report: {workflow['result']}" if workflow["result"] else words


def next_command(workflow: Json, action: Json) -> str | None:
    """What a person must run for this action, if anything."""
    ids = shlex.join([workflow["id"], action["id"]])
    if action["status"] == "awaiting_approval":
        return f"To approve it: memplane workflows approve {ids}"
    if action["status"] == "in_doubt":
        return f"Check the tool's own records, and then: memplane workflows resolve {ids} --outcome executed|failed"
    return None
