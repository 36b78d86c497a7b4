"""Writes a stream's plain text straight to its client, in the events that vLLM would have made.

For each token, vLLM builds and checks several pydantic objects, in a task that must first be woken. Where no parser
reads the reply, its events differ only in their text. So once two such events have been seen, they serve as a template.
Before the next output that is not plain text, vLLM is given all that it missed as one output, so that its counts and
final events are right. The event that it makes of that is dropped.
"""

import re
from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

from msgspec.json import encode

_NUMBERED = b"event: response."  # Only the Responses API numbers its events.
_NUMBER = re.compile(rb'(.*"sequence_number":)(\d+)(.*)', re.DOTALL)


class BodyWriter(Protocol):
    """The body of a reply that has begun."""

    @property
    def is_ready(self) -> bool:
        """Its client is there, and keeping up."""

    def write(self, data: bytes) -> None: ...


class _Template(NamedTuple):
    before_text: bytes
    after_text: bytes
    after_number: bytes | None


class TextShortcut:
    def __init__(self, outlet: BodyWriter) -> None:
        self._outlet = outlet
        self._template: _Template | None = None
        self._seen: tuple[_Template | None, str] = None, ""
        self._events: list[bytes] = []  # Those of the output that vLLM is working on.
        self._texts: list[str] = []
        self._token_ids: list[int] = []
        self._next_number = 0
        self._is_catching_up = False

    @property
    def is_ready(self) -> bool:
        return self._template is not None and self._outlet.is_ready

    def write(self, text: str, token_ids: Sequence[int]) -> None:
        assert self._template
        self._token_ids += token_ids
        if not text:  # A token may be only a part of a character.
            return
        self._texts.append(text)
        before_text, after_text, after_number = self._template
        if after_number is None:
            self._outlet.write(b"%s%s%s" % (before_text, encode(text), after_text))
        else:
            self._outlet.write(b"%s%s%s%d%s" % (before_text, encode(text), after_text, self._next_number, after_number))
            self._next_number += 1

    def pass_on(self, event: bytes) -> bytes | None:
        """Takes each event that vLLM makes. Returns what to send for it."""
        if self._is_catching_up:
            return None
        if self._template is None:
            self._events.append(event)
        if event.startswith(_NUMBERED) and (numbered := _NUMBER.match(event)):
            event = b"%s%d%s" % (numbered[1], self._next_number, numbered[3])
            self._next_number += 1
        return event

    def missed_before(self, output: Any) -> Any:
        """The RequestOutput that vLLM must be given before this one, if any."""
        if not self._token_ids:
            return None
        text = "".join(self._texts)
        sequence = replace(
            output.outputs[0], text=text, token_ids=self._token_ids, finish_reason=None, stop_reason=None
        )
        missed = copy(output)
        missed.outputs = [sequence]
        missed.finished = False
        self._texts = []
        self._token_ids = []
        self._is_catching_up = True
        return missed

    def note_done(self, output: Any) -> None:
        """vLLM has made all its events for this output."""
        self._is_catching_up = False
        if self._template is None:
            text = output.outputs[0].text
            template = _template_of(self._events[0], text) if len(self._events) == 1 and text else None
            earlier_template, earlier_text = self._seen
            # Under two texts, anything else that changes, such as a count of tokens, would differ too.
            if template == earlier_template and text != earlier_text:
                self._template = template
            self._seen = template, text
            self._events = []


def _template_of(event: bytes, text: str) -> _Template | None:
    before_text, *rest = event.split(b'":' + encode(text))
    if len(rest) != 1:
        return None
    if not event.startswith(_NUMBERED):
        return _Template(before_text + b'":', rest[0], None)
    numbered = _NUMBER.match(rest[0])
    return _Template(before_text + b'":', numbered[1], numbered[3]) if numbered else None
