"""A conversation while one request works on it: its capsules as they are now, and its prompt as tokens."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

from memplane.cluster.serving.replica_set import ReplicaSet
from memplane.cluster.serving.request_fields import Options
from memplane.engine.channel.messages import ReplicaInfo
from memplane.memory.prompt import Entry
from memplane.memory.sessions.alignment import Aligner, Alignment
from memplane.memory.sessions.cached_prompt import CachedPrompt
from memplane.memory.sessions.conversation import Body, Conversation, CurrentCapsules, Slot, bodies_of, opening
from memplane.memory.sessions.store import Stored
from memplane.wire.errors import ApiError

if TYPE_CHECKING:
    from memplane.engine.protocols.prompter import Prompter

INSTRUCTIONS = "instructions"
"""Among a context's fields: system text that came beside the messages."""
_UNLIKE_ANY_TEXT = "\ue000"


@dataclass
class Context:
    conversation: Conversation
    stored: Stored | None
    """None without a session."""
    fields: Body
    """Those of a chat request, but for its messages."""
    prompter: "Prompter"
    model: ReplicaSet
    request_id: str
    options: Options = field(default_factory=Options)
    may_be_refused: bool = True
    memory: CurrentCapsules = field(default_factory=lambda: CurrentCapsules({}))
    _rendered: tuple[list[Body], list[int]] = field(default_factory=lambda: ([], []))

    @property
    def info(self) -> ReplicaInfo:
        if info := self.model.any_info():
            return info
        raise ApiError(503, "No replica of this model is running. Retry, and see `memplane status`.")

    def slots(self) -> list[Slot]:
        return self.conversation.slots(self.memory)

    def bodies(self, slots: Sequence[Slot] | None = None) -> list[Body]:
        slots = self.slots() if slots is None else slots
        return bodies_of(opening(self.conversation, self.memory), self.fields.get(INSTRUCTIONS), slots)

    def entries(self, end: int | None = None) -> list[Entry]:
        """In the prompt's order, as far as that message."""
        later = (entry for slot in self.slots() if end is None or slot.first < end for entry in slot.entries)
        return list({entry.tag: entry for entry in (*opening(self.conversation, self.memory), *later)}.values())

    async def render(self) -> list[int]:
        """As a request with these messages would be."""
        if (bodies := self.bodies()) != self._rendered[0]:
            self._rendered = bodies, await self._render(bodies)
        return self._rendered[1]

    async def check_messages(self) -> None:
        """Of a chat that may still lack the user's turn which its template needs."""
        bodies = self.bodies()
        has_user = any(body["role"] == "user" for body in bodies)
        await self._render(bodies if has_user else [*bodies, {"role": "user", "content": _UNLIKE_ANY_TEXT}])

    async def align(self, old: Sequence[int], new: Sequence[int], *, finds_moves: bool = False) -> Alignment:
        if not old:
            return Alignment(list(new), 0, [])
        decode = partial(self.prompter.tokenizer.decode, skip_special_tokens=False)
        return await asyncio.to_thread(
            Aligner(self.prompter.delimiters, decode).align, old, new, finds_moves=finds_moves
        )

    async def own_cached_prompt(self) -> CachedPrompt:
        """Only the tokens of the messages that it has, and exact."""
        old = self.conversation.cached
        with suppress(ApiError):  # Its template may not take so short a chat.
            kept = (await self.align(old.tokens, await self.render())).kept
            return CachedPrompt(
                holds_for="" if old.lineage else old.holds_for, tokens=old.tokens[:kept], nodes=old.nodes
            )
        return CachedPrompt()

    async def count_before(self, index: int | None, tokens: Sequence[int]) -> int:
        """How many of the prompt's tokens stand before the words of that message. With None, all do."""
        slots = [slot for slot in self.slots() if slot.body]
        place = next((place for place, slot in enumerate(slots) if index is not None and slot.first >= index), None)
        if place is None:
            return len(tokens)
        header = {name: value for name, value in (slots[place].body or {}).items() if name in ("role", "tool_call_id")}
        changed = slots[place]._replace(body=header | {"content": _UNLIKE_ANY_TEXT}, entries=())
        # Some templates refuse a chat that ends before its user has spoken.
        has_user = any(slot.body and slot.body["role"] == "user" for slot in slots[: place + 1])
        others = self.bodies([*slots[:place], changed, *([] if has_user else slots[place + 1 :])])
        return (await self.align(tokens, await self._render(others))).kept

    async def _render(self, bodies: list[Body]) -> list[int]:
        try:
            return await self.prompter.render(self.fields, bodies)
        except ValueError as error:
            raise ApiError(400, f"The chat cannot be put before this model: {str(error)[:1000]}") from None
