"""What a workflow came to. Its `status` says only how its run went: it succeeds although every call was denied."""

from collections.abc import Sequence
from typing import NamedTuple

from memplane.agents.workflow import ENDED, Action, ActionStatus, Status, WorkflowOutcome, shortened

ACTIONS_FAILED = "of the actions failed or are in doubt. See `reason`."
"""Ends the `error` of a workflow that failed only through its actions, which a person may have resolved since."""
MAX_REASON_CHARS = 500


class Summary(NamedTuple):
    outcome: WorkflowOutcome
    outcome_reason: str | None = None


def summarise(status: Status, error: str | None, actions: Sequence[Action]) -> Summary:
    """What needs a person comes first."""

    def having(*statuses: ActionStatus) -> list[Action]:
        return [action for action in actions if action.status in statuses]

    if waiting := having("awaiting_approval"):
        return Summary("awaiting_approval", _reason(waiting))
    if doubtful := having("in_doubt"):
        return Summary("in_doubt", _reason(doubtful))
    if status not in ENDED or status == "cancelled":
        return Summary(status)
    if status == "failed" and not (error or "").endswith(ACTIONS_FAILED):
        return Summary("failed", error)
    failed = having("failed")
    denied = having("denied")
    if failed and (status == "failed" or not having("executed")):
        return Summary("failed", _reason(failed))
    if not failed and not denied:
        return Summary("succeeded")
    if having("executed"):
        return Summary("partial", _reason(having("failed", "denied")))
    has_timed_out = all(action.decided_by == "timeout" for action in denied)
    return Summary("timed_out" if has_timed_out else "denied", _reason(denied))


def _reason(actions: Sequence[Action]) -> str:
    """That of the first. An erased action has none."""
    first = actions[0]
    reason = shortened(first.reason, MAX_REASON_CHARS) if first.reason else first.status.replace("_", " ")
    more = f" (and {len(actions) - 1} more)" if len(actions) > 1 else ""
    return f"{first.tool}: {reason}{more}"
