"""Ready policies: each looks at what the model would see, and says which messages to edit. They spare pinned ones."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from memplane.memory.sessions.context_edits import ClearToolUses
from memplane.memory.sessions.conversation import CUT_MARK, Body, LoggedDirective, Slot, overlap, text_of
from memplane.memory.sessions.schema import CutToolOutput, Summarize

INSTRUCTING_ROLES = ("system", "developer")


def tool_output_to_cut(policy: CutToolOutput, slots: Sequence[Slot], pins: Sequence[LoggedDirective]) -> list[int]:
    replies = _indices(slots, "assistant")
    end = replies[-policy.after_turns] if len(replies) >= policy.after_turns else 0
    return [
        slot.first
        for slot in slots
        if slot.first < end and slot.status == "active" and slot.body and slot.body["role"] == "tool"
        and len(text_of(slot.body)) > policy.keep_chars + len(CUT_MARK) and not _is_pinned(slot, pins)
    ]  # fmt: skip


class ToolUse(NamedTuple):
    call: Body
    call_index: int
    result: Slot


def tool_uses(slots: Sequence[Slot]) -> list[ToolUse]:
    """Those that have their result, in its order."""
    calls: dict[str, tuple[Body, int]] = {}
    uses = []
    for slot in slots:
        body = slot.body or {}
        calls |= {str(call.get("id")): (call, slot.first) for call in body.get("tool_calls") or ()}
        if body.get("role") == "tool" and (found := calls.get(str(body.get("tool_call_id")))):
            uses.append(ToolUse(*found, slot))
    return uses


def tool_uses_to_clear(edit: ClearToolUses, uses: Sequence[ToolUse], pins: Sequence[LoggedDirective]) -> list[ToolUse]:
    uses = [use for use in uses if use.call["function"].get("name") not in (edit.exclude_tools or ())]
    older = uses[: max(len(uses) - edit.keep.value, 0)]
    return [use for use in older if use.result.status == "active" and not _is_pinned(use.result, pins)]


def ranges_to_summarize(
    policy: Summarize, slots: Sequence[Slot], pins: Sequence[LoggedDirective], first_new: int
) -> list[tuple[int, int]]:
    """All before the last turns and the new messages. A call and its results are never parted."""
    groups: list[list[Slot]] = []
    for slot in slots:
        if slot.body and slot.body["role"] == "tool" and groups:
            groups[-1].append(slot)
        elif slot.body:
            groups.append([slot])
    replies = [index for index in _indices(slots, "assistant") if index < first_new]
    if len(replies) <= policy.keep_turns:
        return []
    last = replies[-policy.keep_turns - 1]

    def may_go(group: list[Slot]) -> bool:
        is_spared = any(_is_pinned(slot, pins) or _role(slot) in INSTRUCTING_ROLES for slot in group)
        return group[0].first <= last and group[-1].end <= first_new and not is_spared

    runs = [[slot for group in run for slot in group] for goes, run in groupby(groups, may_go) if goes]
    return [(run[0].first, run[-1].end) for run in runs if any(slot.status != "summarized" for slot in run)]


def _role(slot: Slot) -> str | None:
    return slot.body["role"] if slot.body else None


def _indices(slots: Sequence[Slot], role: str) -> list[int]:
    return [slot.first for slot in slots if _role(slot) == role]


def _is_pinned(slot: Slot, pins: Sequence[LoggedDirective]) -> bool:
    return any(overlap(pin.messages, (slot.first, slot.end)) for pin in pins)
