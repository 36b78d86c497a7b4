"""`memplane workflows approve`, `reject` and `resolve`."""

import json
import sys
from collections.abc import Callable

import typer

from memplane.cli.api import Api, route
from memplane.cli.output import CommandError, printable
from memplane.cli.workflow_words import Json, call_words
from memplane.cli.workflows import print_action, print_workflow


class Decision:
    """A person's decision on one action of a workflow, as that workflow was when this was made."""

    def __init__(self, workflow_id: str, action_id: str | None, subject: str | None, *, as_json: bool) -> None:
        self._api = Api.from_environment()
        self._workflow = self._api.call(route("workflows", workflow_id, subject=subject))
        self._action_id = action_id
        self._as_json = as_json

    def approve(self, digest: str | None, *, is_confirmed: bool) -> None:
        """The digest that is sent is the caller's, or else that of the call which is shown here."""
        action = self._choose("await approval", _awaits_approval)
        if digest is None and not is_confirmed:
            self._ask(action)
        self._send(action, "approve", {"digest": action["digest"] if digest is None else digest.strip()}, "Approved")

    def reject(self, reason: str) -> None:
        action = self._choose("await approval", _awaits_approval)
        self._send(action, "reject", {"reason": reason}, "Rejected")

    def resolve(self, outcome: str) -> None:
        action = self._choose("are in doubt", lambda action: action["resolvable"])
        self._send(action, "resolve", {"outcome": outcome}, f"Recorded as {outcome}")

    def _choose(self, state: str, is_in_state: Callable[[Json], bool]) -> Json:
        """The action that was named, or else the only one in that state."""
        actions = self._workflow["actions"]
        if self._action_id is not None:
            found = [action for action in actions if action["id"] == self._action_id]
            problem = f"The workflow has no action '{self._action_id}'."
        elif found := [action for action in actions if is_in_state(action)]:
            problem = f"{len(found)} actions {state}. Name one, after the workflow's id."
        else:
            problem = f"No actions {state}. The workflow's status is {self._workflow['status']}."
        if len(found) != 1:
            raise CommandError(printable(f"{problem} See `memplane workflows show {self._workflow['id']}`."))
        return found[0]

    def _ask(self, action: Json) -> None:
        if not _awaits_approval(action):
            raise CommandError(printable(f"Action {action['id']} is {action['status']}, and needs no approval now."))
        if self._as_json:
            raise CommandError("With --json there is no question to answer. Add --digest or --yes.")
        print_workflow(self._workflow)
        print_action(action)
        if not (sys.stdin.isatty() and sys.stdout.isatty()):
            raise CommandError(
                "Nothing was approved, since there is no terminal to ask at. "
                f"To approve exactly this call, add --digest {printable(action['digest'])}"
            )
        if not typer.confirm("\nSend this call?"):
            raise CommandError("Nothing was approved. The call still waits; `memplane workflows reject` refuses it.")

    def _send(self, action: Json, verb: str, body: Json, done: str) -> None:
        decided = self._api.call(route("workflows", self._workflow["id"], "actions", action["id"], verb), body)
        print(json.dumps(decided) if self._as_json else printable(f"{done}: {call_words(decided)}"))


def _awaits_approval(action: Json) -> bool:
    return action["status"] == "awaiting_approval"
