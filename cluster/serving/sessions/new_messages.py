"""What a turn may hold, and how a request's own messages are numbered in its conversation."""

from bisect import bisect_left
from collections.abc import Sequence

from pydantic import TypeAdapter, ValidationError

from memplane.engine.protocols.paths import COMPLETIONS_PATH
from memplane.engine.protocols.translator import Chat
from memplane.memory.sessions.conversation import Body
from memplane.memory.sessions.schema import Applied, Directive, Messages
from memplane.wire.errors import ApiError

_NEVER = ("echo", "return_prompt_text", "truncate_prompt_tokens", "previous_input_messages")
_MESSAGES: TypeAdapter[list[Body]] = TypeAdapter(Messages)


def unfit_field(body: Body, *, is_kept: bool) -> str | None:
    """One that would make another prompt than the conversation's, or a reply that it cannot keep."""
    unfit = {name: body.get(name) for name in _NEVER}
    unfit["truncation"] = body.get("truncation") == "auto"
    if is_kept:
        unfit["n"] = body.get("n") not in (None, 1)
        unfit["continue_final_message"] = body.get("continue_final_message")
    return next((name for name, value in unfit.items() if value), None)


def check_fields_of_turn(path: str, body: Body, *, is_kept: bool) -> None:
    if path == COMPLETIONS_PATH:
        raise ApiError(400, "Sessions and directives need messages. Send a chat completion.", param="memplane")
    if name := unfit_field(body, is_kept=is_kept):
        message = f"`{name}` does not go with a session, a stored response or directives. Leave it out."
        raise ApiError(400, message, param=name)


def check_turn(chat: Chat) -> list[Body]:
    try:
        return _MESSAGES.validate_python(chat.messages)
    except ValidationError as error:
        where = ".".join(map(str, ("messages", *error.errors()[0]["loc"])))
        raise ApiError(400, f"{where}: {error.errors()[0]['msg']}.", param=where) from None


def renumbered(directives: Sequence[Directive], chat: Chat, first: int) -> list[Directive]:
    """Their ranges count the request's own messages, the first of which becomes the conversation's `first`."""
    starts = _starts(chat)
    result = []
    for each in directives:
        if each.messages:
            if each.messages[1] >= len(starts):
                problem = f"passes the end: there are {len(starts) - 1} messages. Shorten it."
                raise ApiError(400, f"The range {list(each.messages)} {problem}")
            if any(edge + 1 < len(starts) and starts[edge] == starts[edge + 1] for edge in each.messages):
                raise ApiError(400, f"The range {list(each.messages)} splits the items of one reply. Widen it.")
            each = each.model_copy(update={"messages": tuple(first + starts[edge] for edge in each.messages)})
        result.append(each)
    return result


def as_sent(entries: Sequence[Applied], chat: Chat, first: int) -> list[Applied]:
    """The reverse of `renumbered`."""
    starts = _starts(chat)
    for entry in (entry for entry in entries if entry.messages and entry.messages[0] >= first):
        assert entry.messages
        begin, end = (edge - first for edge in entry.messages)
        last = bisect_left(starts, end + 1) - 1 if end in starts else bisect_left(starts, end)
        entry.messages = bisect_left(starts, begin + 1) - 1, last
    return list(entries)


def _starts(chat: Chat) -> Sequence[int]:
    return chat.starts or range(len(chat.messages) + 1)
