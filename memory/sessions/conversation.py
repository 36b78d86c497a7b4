"""A conversation is its messages as they were sent, and a log of directives. What a model sees follows from those."""

import secrets
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, NamedTuple

from memplane.memory import prompt
from memplane.memory.capsule import Ref
from memplane.memory.prompt import Entry
from memplane.memory.sessions.cached_prompt import CachedPrompt
from memplane.memory.sessions.schema import EDITS, Applied, Directive, Policies, ShownMessage, Status
from memplane.wire.errors import ApiError

Body = dict[str, Any]
CUT_MARK = "\n[cut]"
WITHDRAWN = "[This reply rested on memory that has since been corrected.]"


class Message(NamedTuple):
    body: Body
    capsules: Sequence[str] = ()
    """Those that came with its turn, and stand before its text."""
    origin: str = "caller"
    """Or "model"; "erased" for a reply that lost its words; or "scratch" for a message that was not kept."""


class LoggedDirective(Applied):
    num_messages: int
    """In the conversation at that time."""
    content: str | None = None
    transcripts: list[str] = []  # noqa: RUF012 - pydantic copies it.
    cut_to: dict[int, int] = {}  # noqa: RUF012 - pydantic copies it.
    """Characters, by index."""
    emptied_calls: list[str] = []  # noqa: RUF012 - pydantic copies it.
    """The ids of the tool calls whose arguments a cut takes too."""

    def shown(self) -> Applied:
        return Applied(**{name: getattr(self, name) for name in Applied.model_fields})


class Read(NamedTuple):
    """The replies in [first, end) were written with a capsule's version before the model."""

    first: int
    end: int
    is_own: bool = False
    """The conversation made that capsule."""


class CurrentCapsules(NamedTuple):
    """A conversation's capsules, as they are at this moment."""

    entries: Mapping[str, Sequence[Entry]]
    """By id, of those that are valid. A document has its passages."""
    seal: Entry | None = None
    outdated: Collection[Ref] = ()


class Slot(NamedTuple):
    """What stands for the messages [first, end)."""

    first: int
    end: int
    status: Status
    body: Body | None
    entries: Sequence[Entry] = ()
    """All that stand before its text."""
    summaries: Sequence[Entry] = ()


def new_tag() -> str:
    return secrets.token_hex(8)


@dataclass
class Conversation:
    tenant: str
    model: str
    subject: str = ""
    id: str | None = None
    """None if it is only one request's."""
    family: str = ""
    """The subject of its summaries, if it has none itself. Forks share it."""
    tag: str = field(default_factory=new_tag)
    policies: Policies = field(default_factory=Policies)
    tools: list[Body] | None = None
    fields: Body = field(default_factory=dict)
    """Those of its last turn that shape a prompt."""
    capsules: dict[str, int] = field(default_factory=dict)
    """They open the system text. With how many messages there were when each came."""
    messages: list[Message] = field(default_factory=list)
    log: list[LoggedDirective] = field(default_factory=list)
    reads: dict[Ref, Read] = field(default_factory=dict)
    cached: CachedPrompt = field(default_factory=CachedPrompt)
    metadata: dict[str, str] = field(default_factory=dict)
    expires_at: float | None = None
    """Only a session that holds a chain of stored responses expires."""

    def note(self, op: Any, messages: tuple[int, int] | None, **fields: Any) -> LoggedDirective:
        fields |= {"number": len(self.log), "created_at": time.time(), "num_messages": len(self.messages)}
        self.log.append(LoggedDirective(op=op, messages=messages, **fields))
        return self.log[-1]

    def capsule_ids(self) -> set[str]:
        lists = [list(self.capsules), *(each.capsules for each in self.messages), *(each.capsules for each in self.log)]
        return {capsule_id for ids in lists for capsule_id in ids}

    @property
    def uses_memory(self) -> bool:
        return bool(self.subject or self.reads or self.capsule_ids())

    def edits(self) -> list[LoggedDirective]:
        """Those in force."""
        return [entry for entry in self.log if entry.op in EDITS and not entry.is_undone]

    def pins(self) -> list[LoggedDirective]:
        """Those in force."""
        pins = list[LoggedDirective]()
        now_s = time.time()
        for entry in self.log:
            if entry.op == "pin" and not entry.is_undone and (entry.expires_at or 0) > now_s:
                pins = [*(pin for pin in pins if pin.messages != entry.messages), entry]
            elif entry.op == "release":
                pins = [pin for pin in pins if entry.messages and not overlap(pin.messages, entry.messages)]
        return pins

    def slots(self, memory: CurrentCapsules) -> list[Slot]:
        """In order. Each message is in one."""
        stale = {index for ref in memory.outdated for index in range(self.reads[ref].first, self.reads[ref].end)}
        owners = [_first_slot(index, each, index in stale) for index, each in enumerate(self.messages)]
        edits = [(edit, *edit.messages) for edit in self.edits() if edit.messages]
        for number, (edit, first, end) in enumerate(edits):
            if edit.op == "cut":
                for index, length in edit.cut_to.items():
                    if (slot := owners[index]).status == "active" and slot.body:
                        body = slot.body | {"content": text_of(slot.body)[:length] + CUT_MARK}
                        owners[index] = slot._replace(status="cut", body=body)
                emptied = set(edit.emptied_calls)
                for index in range(first, end) if emptied else ():
                    if (slot := owners[index]).body and slot.body.get("tool_calls"):
                        owners[index] = slot._replace(body=without_arguments(slot.body, emptied))
            elif edit.op == "drop":
                owners[first:end] = [Slot(index, index + 1, "dropped", None) for index in range(first, end)]
            elif edit.op == "replace":
                owners[first:end] = [Slot(first, end, "replaced", self._replacement(edit, first, end))] * (end - first)
            elif all(each in memory.entries for each in edit.capsules):  # Or its messages stand for themselves again.
                edges = (edge for later, *span in edits[number + 1 :] if later.op != "cut" for edge in span)
                if not any(first < edge < end for edge in edges):  # Such an edit was made while it was out of use.
                    body = {"role": "user", "content": ""}
                    made = _entries(edit.capsules, memory)
                    owners[first:end] = [Slot(first, end, "summarized", body, summaries=made)] * (end - first)
        return self._with_capsules([slot for index, slot in enumerate(owners) if slot.first == index], memory)

    def shown(self, memory: CurrentCapsules) -> list[ShownMessage]:
        shown = []
        for slot in self.slots(memory):
            for index in range(slot.first, slot.end):
                body = (index == slot.first and slot.body) or {"role": self.messages[index].body["role"]}
                if slot.status == "summarized" and index == slot.first:
                    body = body | {"content": "\n".join(entry.text for entry in slot.summaries)}
                shown.append(ShownMessage.model_validate(body | {"index": index, "status": slot.status}))
        return shown

    def check(self, directives: Sequence[Directive], first_new: int, slots: Sequence[Slot]) -> None:
        """Raises ApiError. Messages from `first_new` on came with the directives."""
        spans = sorted(each.messages for each in directives if each.messages)
        for earlier, later in pairwise(spans):
            if overlap(earlier, later):
                raise ApiError(
                    400, f"The ranges {list(earlier)} and {list(later)} overlap. Give each message one directive."
                )
        scratch = min((each.messages[0] for each in directives if each.op == "scratch" and each.messages), default=None)
        count = len(self.messages)
        edges = {slot.first for slot in slots} | {count}
        for op, (first, end) in ((each.op, each.messages) for each in directives if each.messages):
            if end > count:
                raise ApiError(400, f"The range {[first, end]} passes the end: there are {count} messages. Shorten it.")
            if op in EDITS and not {first, end} <= edges:
                raise ApiError(400, f"The range {[first, end]} splits messages that were replaced together. Widen it.")
            if op == "scratch" and first < first_new:
                raise ApiError(400, f"Message {first} has been kept already, so it cannot be scratch. Drop it instead.")
            if op == "pin" and scratch is not None and end > scratch:
                raise ApiError(400, f"The pin reaches past message {scratch}, which is scratch. Shorten it.")

    def roll_back(self, count: int) -> None:
        """To how it was when it had that many messages."""
        if count > len(self.messages):
            raise ApiError(400, f"The session has only {len(self.messages)} messages. Give that many or fewer.")
        del self.messages[count:]
        self.capsules = {capsule_id: since for capsule_id, since in self.capsules.items() if since <= count}
        for entry in self.log:
            entry.is_undone |= entry.num_messages > count and entry.op not in ("release", "rollback")
        self.reads = {
            ref: read._replace(first=min(read.first, count), end=min(read.end, count))
            for ref, read in self.reads.items()
        }
        self.cached.splices = [number for number in self.cached.splices if not self.log[number].is_undone]

    def forget_undone(self) -> None:
        for entry in self.log:
            if entry.is_undone:
                entry.content = None
                entry.capsules = []
                entry.transcripts = []

    def note_reads(self, entries: Sequence[Entry], reply: int | None = None) -> None:
        for entry in entries:
            self.note_read(entry.ref, reply)

    def note_read(self, ref: Ref, reply: int | None) -> None:
        read = self.reads.get(ref, Read(0, 0))
        if reply is not None:
            read = read._replace(first=read.first if read.first < read.end else reply, end=reply + 1)
        self.reads[ref] = read

    def fork(self, count: int) -> "Conversation":
        """It has nothing of what came after that many messages, but for `cached`, which the caller must cut."""
        child = replace(self, tag=new_tag(), messages=list(self.messages), log=[each.model_copy() for each in self.log])
        child.roll_back(count)
        child.expires_at = None
        child.forget_undone()
        ids = child.capsule_ids().union(*(entry.transcripts for entry in child.log))
        child.reads = {ref: read for ref, read in child.reads.items() if read.first < read.end or ref.id in ids}
        return child

    def _replacement(self, edit: LoggedDirective, first: int, end: int) -> Body:
        old = self.messages[first].body
        kept = old if end == first + 1 else {name: old[name] for name in ("role", "tool_call_id") if name in old}
        return kept | {"content": edit.content}

    def _with_capsules(self, slots: list[Slot], memory: CurrentCapsules) -> list[Slot]:
        """Those of a message that is left out pass to the next that is shown, or else to the last."""
        last = max((slot.first for slot in slots if slot.body), default=-1)
        ids = list[str]()
        for place, slot in enumerate(slots):
            ids += [
                each
                for message in self.messages[slot.first : None if slot.first == last else slot.end]
                for each in message.capsules
            ]
            if slot.body and (ids or slot.summaries):
                slots[place] = slot._replace(entries=[*_entries(ids, memory), *slot.summaries])
                ids = []
        return slots


def _first_slot(index: int, message: Message, is_stale: bool) -> Slot:
    if message.origin == "scratch":
        return Slot(index, index + 1, "scratch", None)
    if message.origin == "erased":
        return Slot(index, index + 1, "erased", message.body)
    if is_stale and message.origin == "model":
        kept = {name: value for name, value in message.body.items() if name != "reasoning"}
        return Slot(index, index + 1, "stale", kept | {"content": WITHDRAWN})
    return Slot(index, index + 1, "active", message.body)


def _entries(ids: Sequence[str], memory: CurrentCapsules) -> list[Entry]:
    """Each once, though a passage may be named beside its document."""
    return list({entry.tag: entry for capsule_id in ids for entry in memory.entries.get(capsule_id, ())}.values())


def opening(conversation: Conversation, memory: CurrentCapsules) -> list[Entry]:
    return [*_entries(list(conversation.capsules), memory), *([memory.seal] if memory.seal else [])]


def bodies_of(top: Sequence[Entry], instructions: str | None, slots: Sequence[Slot]) -> list[Body]:
    """The messages of a prompt, each after its capsules."""
    bodies = [_after(slot.entries, slot.body) for slot in slots if slot.body]
    if instructions:
        first = bodies.pop(0) if bodies and bodies[0]["role"] == "system" else {"role": "system"}
        bodies.insert(0, first | {"content": prompt.before(instructions, first.get("content"))})
    if bodies and bodies[0]["role"] == "system":
        return [_after(top, bodies[0]), *bodies[1:]]
    return [{"role": "system", "content": text}, *bodies] if (text := prompt.render(top)) else bodies


def _after(entries: Sequence[Entry], body: Body) -> Body:
    return body | {"content": prompt.before(text, body.get("content"))} if (text := prompt.render(entries)) else body


def without_arguments(reply: Body, call_ids: Collection[str]) -> Body:
    """Those calls keep their ids and names, since the tools' own messages answer to them."""
    calls = [
        call | {"function": call["function"] | {"arguments": "{}"}} if call.get("id") in call_ids else call
        for call in reply["tool_calls"]
    ]
    return reply | {"tool_calls": calls}


def text_of(body: Body) -> str:
    if isinstance(content := body.get("content"), list):
        return "\n".join(part if isinstance(part, str) else str(part.get("text", "")) for part in content)
    return str(content or "")


def overlap(first: tuple[int, int] | None, second: tuple[int, int]) -> bool:
    return first is not None and first[0] < second[1] and second[0] < first[1]
