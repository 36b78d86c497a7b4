"""`memplane chat`. Replies go to standard output, and all else to standard error."""

import re
import shlex
import sys
import time
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

from memplane.cli.api import Api, CallError, route
from memplane.cli.output import CommandError, counted, printable, printable_lines, progress
from memplane.cli.reuse_words import describe_reuse
from memplane.cluster.serving.request_record import explain_miss
from memplane.engine.reuse import Miss

PROMPT = "> "
BUSY_PAUSES_S = (0.1, 0.3, 1.0, 2.0)
_ORDINARY_MISSES = ("end_of_prompt", "not_cached")  # Every turn adds text that no cache has.
_FULL_CONTEXT = re.compile(r"maximum context length|exceeds the max_model_len|the model's context is")
_ENDINGS = {
    "length": "The reply was cut off, by --max-tokens or by the end of the model's context.",
    "tool_calls": "The model asked for a tool call. `memplane chat` runs no tools.",
}


@dataclass(frozen=True)
class TurnOptions:
    subject: str | None = None
    max_tokens: int | None = None
    temperature: float | None = None
    recall: int | None = None


def chat(session_id: str | None, model: str | None, system: str | None, options: TurnOptions) -> None:
    api = Api.from_environment()
    session = _open_session(api, session_id, model, system, options.subject)
    if sys.stdin.isatty():
        _chat_at_terminal(api, session["id"], options)
        subject = f" --subject {shlex.quote(options.subject)}" if options.subject else ""
        progress(printable(f"To go on later: memplane chat --session {session['id']}{subject}"))
    else:
        for text in _piped_turns():
            take_turn(api, session["id"], text, options)


def take_turn(api: Api, session_id: str, text: str, options: TurnOptions) -> None:
    """Print the reply as it comes, and then what its prompt reused. The server stores only a whole turn."""
    started_s = time.monotonic()
    first_token_s = None
    finish_reason = None
    last: dict[str, Any] = {}
    shown = ""
    is_thinking = False
    try:
        with closing(_chunks(api, _request(session_id, text, options))) as chunks:
            for last in chunks:
                first_token_s = first_token_s or time.monotonic() - started_s
                for choice in last["choices"]:
                    finish_reason = choice.get("finish_reason") or finish_reason
                    if choice["delta"].get("reasoning") and not is_thinking:
                        is_thinking = True
                        progress("[The model is thinking.]")
                    if piece := printable_lines(choice["delta"].get("content") or ""):
                        shown = piece
                        print(piece, end="", flush=True)
    except CallError as error:
        if _FULL_CONTEXT.search(str(error)):
            raise CommandError(
                "This turn does not fit in the model's context, and was not stored. Send less, lower --max-tokens, "
                f"or start a new session with `memplane chat`. The server said: {error}"
            ) from None
        raise
    finally:
        if shown and not shown.endswith("\n"):
            print(flush=True)
    for remark in _remarks(last, first_token_s or 0, finish_reason):
        progress(printable(f"[{remark}]"))


def _chunks(api: Api, request: dict[str, Any]) -> Generator[dict[str, Any], None, None]:
    """After Ctrl-C, the session stays busy until the server has noticed that the turn before was stopped."""
    for pause_s in (*BUSY_PAUSES_S, None):
        try:
            yield from api.chunks("/v1/chat/completions", request)
            return
        except CallError as error:
            if error.status != HTTPStatus.CONFLICT or pause_s is None:
                raise
            time.sleep(pause_s)


def _open_session(
    api: Api, session_id: str | None, model: str | None, system: str | None, subject: str | None
) -> dict[str, Any]:
    if session_id is None:
        messages = [{"role": "system", "content": system}] if system else []
        session = api.call("/v1/sessions", {"model": model, "subject": subject, "messages": messages})
        progress(printable(f"Session {session['id']}, with {session['model']}."))
        return session
    if model is not None or system is not None:
        raise CommandError("A session keeps its model and its system text. Give --session without --model or --system.")
    session = api.call(route("sessions", session_id, subject=subject))
    length = counted(session["num_messages"], "message")
    progress(printable(f"Session {session['id']}, with {session['model']}. It has {length} so far."))
    return session


def _chat_at_terminal(api: Api, session_id: str, options: TurnOptions) -> None:
    with suppress(ImportError):
        import readline  # noqa: F401 - it gives `input` its editing keys and its history.
    progress("Ctrl-C stops a reply. Ctrl-D ends the chat.")
    while True:
        try:
            text = input(PROMPT if sys.stdout.isatty() else "")
        except (EOFError, KeyboardInterrupt):
            return progress("")
        try:
            if text.strip():
                take_turn(api, session_id, text, options)
        except KeyboardInterrupt:
            progress("[Stopped. The session keeps no turn that was cut short.]")
        except CommandError as error:
            progress(f"memplane: {error}")


def _piped_turns() -> Iterator[str]:
    for number, line in enumerate(sys.stdin.buffer, 1):
        try:
            text = line.decode("utf-8-sig").rstrip("\r\n")
        except UnicodeDecodeError:
            raise CommandError(f"Line {number} of the input is not UTF-8 text. Convert it to UTF-8.") from None
        if text.strip():
            yield text


def _request(session_id: str, text: str, options: TurnOptions) -> dict[str, Any]:
    recall = {"limit": options.recall} if options.recall else None
    return _given(
        messages=[{"role": "user", "content": text}],
        stream=True,
        stream_options={"include_usage": True},
        max_tokens=options.max_tokens,
        temperature=options.temperature,
        memplane=_given(session=session_id, subject=options.subject, recall=recall),
    )


def _given(**fields: object) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _remarks(last_chunk: Mapping[str, Any], first_token_s: float, finish_reason: str | None) -> Iterator[str]:
    report = last_chunk["memplane"]
    reuse = describe_reuse(report["reused"], last_chunk["usage"]["prompt_tokens"])
    yield f"Replica {report['replica']} {reuse}. First token in {first_token_s:.2f} s."
    if report["miss"]["cause"] not in _ORDINARY_MISSES:
        yield explain_miss(Miss(**report["miss"]))
    if report["capsules"]:
        yield "Memory in the prompt: " + ", ".join(f"{ref['id']} v{ref['version']}" for ref in report["capsules"]) + "."
    if finish_reason in _ENDINGS:
        yield _ENDINGS[finish_reason]
