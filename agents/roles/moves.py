"""What the agents can ask the runtime to do next. A move's `place` names its spot in the workflow."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from memplane.agents.roles.transcript import Message
from memplane.agents.schemas import Schema
from memplane.agents.workflow import Action, Call, Role


class WorkflowFailure(Exception):
    """The workflow cannot go on. The message becomes its `error`."""


@dataclass(frozen=True)
class Ask:
    place: str
    role: Role
    messages: list[Message]
    schema: Schema
    """Guides the model's decoding. A model behind a URL may ignore it."""
    accepts: Schema
    """What an answer must fit to be of any use."""
    flag: Callable[[dict[str, Any]], str | None] = lambda answer: None


@dataclass(frozen=True)
class Act:
    place: str
    call: Call
    untrusted: bool
    veto: tuple[str, str] | None = None
    """Who has turned it down already, and why."""


@dataclass(frozen=True)
class Finish:
    report: str
    findings: Sequence[Action]
    """The reads that succeeded."""


Move = Ask | Act | Finish
