"""Writes the record of each model request that ends."""

import re
import time
from collections.abc import Callable
from contextvars import ContextVar

from memplane.cluster.serving.metrics import note_end
from memplane.cluster.serving.model_call import ModelCall
from memplane.cluster.serving.recent_requests import Entry
from memplane.cluster.serving.request_record import Milliseconds, RequestRecord

CALLERS_HEADERS: ContextVar[list[tuple[bytes, bytes]]] = ContextVar("callers_headers")
"""They may name a trace."""

MAX_ERROR_CHARS = 400
_OPENING = re.compile(r"""(?<!\w)b?['"]|[{\[]""")  # The apostrophe in "the model's context" opens nothing.
_FIRST_PROBLEM = re.compile(r"\d+ validation errors?:\n.{0,100}?'loc': '([\w.]{1,100})', 'msg': '([^'\n]{1,200})'")
_GRAMMAR_ERROR = re.compile(r"(?:Grammar error|Invalid grammar specification|Failed to transform [a-z ]+): ")
_LAST_CLOSING = re.compile(r""".*(?:['"](?!\w)|[}\]])""")


class RequestLog:
    def __init__(self, ingress: str, keep: Callable[[Entry], object]) -> None:
        self.on_record: Callable[[str, RequestRecord], object] | None = None
        """Takes the tenant too."""
        self._ingress = ingress
        self._keep = keep

    def add(self, call: ModelCall, model: str, status: int | None, error: str | None = None) -> None:
        """`status` is None if the client left first."""
        call.is_logged = True
        total_s = time.monotonic() - call.began_s
        times_s = _phases_s(call, total_s)
        note_end(model, status, times_s)
        field = call.reply_field()
        now_s = time.time()
        # A curator need not name a session's subject. Until that is known, the record is one that every key may read.
        is_attributed = call.subject is not None or call.options.subject is not None
        record = RequestRecord(
            id=call.id,
            created=now_s - total_s,
            model=model,
            subject=call.subject or call.options.subject,
            session=call.options.session if is_attributed else None,
            status="cancelled" if status is None else "succeeded" if status < 400 else "failed",
            http_status=status,
            error=reason_of(error) if error else None,
            attempts=call.attempts,
            prompt_tokens=sum(each.prompt_tokens for each in call.served),
            output_tokens=call.output_tokens,
            attainable_tokens=call.attainable_tokens,
            diverged_from=field.miss.diverged_from if field else None,
            ms=Milliseconds(**{name: round(1000 * time_s, 1) for name, time_s in times_s.items()}),
            **dict(field or {}),
        )
        self._keep(
            Entry(
                tenant=call.tenant,
                id=call.id,
                subject=record.subject,
                began_s=record.created,
                ended_s=now_s,
                origin=self._ingress,
                record=record.model_dump_json().encode(),
                status=record.status,
                model=model,
                session=record.session,
                miss=field.miss.cause.value if field else None,
            )
        )
        if self.on_record:
            self.on_record(call.tenant, record)


def reason_of(message: str) -> str:
    """vLLM puts what is wrong with a body on further lines, beside the values themselves."""
    grammar_error = _GRAMMAR_ERROR.match(message)
    if grammar_error:  # Their compilers repeat parts of the caller's schema without quotation marks.
        return f"{grammar_error[0]}…"
    problem = _FIRST_PROBLEM.match(message)
    return _without_quotations(f"{problem[1]}: {problem[2]}" if problem else message)


def _without_quotations(message: str) -> str:
    """Its first line, less all from its first quotation to its last. A record may hold no text of the prompt."""
    line = message.partition("\n")[0]
    opening = _OPENING.search(line)
    if opening:
        # If the line is cut, the end of a quotation may be what is cut off.
        is_whole = len(line) <= MAX_ERROR_CHARS and line == message
        quoted = _LAST_CLOSING.match(line, opening.end()) if is_whole else None
        line = line[: opening.start()] + "…" + (line[quoted.end() :] if quoted else "")
    return line[:MAX_ERROR_CHARS].encode(errors="replace").decode()


def _phases_s(call: ModelCall, total_s: float) -> dict[str, float]:
    if not call.served:
        return {"queue": total_s}
    report = call.served[0].report
    first_token_s = call.served[0].first_token_s - call.began_s
    return {
        "queue": max(first_token_s - report.load_s - report.prefill_s, 0),
        "load": report.load_s,
        "prefill": report.prefill_s,
        "decode": total_s - first_token_s,
    }
