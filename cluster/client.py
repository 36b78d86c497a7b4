"""The Python client of the routes beyond the model protocols. It imports neither Ray nor torch."""

import json
import time
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from itertools import islice
from typing import Any, Literal, Self
from urllib.parse import quote, urlencode

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from memplane.agents.workflow import (
    ENDED,
    Action,
    ActionStatus,
    Call,
    Event,
    OpenStatus,
    Status,
    Template,
    Workflow,
    WorkflowAction,
)
from memplane.cluster.connection import Connection, MemplaneError
from memplane.cluster.http.identity import Identity
from memplane.cluster.serving.request_record import RequestOrder, RequestRecord, RequestStatus
from memplane.memory.capsule import Capsule, Erasure, Kind, Match, Receipt, Ref, Trust
from memplane.memory.capsule import Status as CapsuleStatus
from memplane.memory.graph_schema import Graph
from memplane.memory.sessions.schema import Applied, Directive, Session, SessionHead

__all__ = [
    "Action", "Applied", "Call", "Capsule", "Client", "Directive", "Erasure", "Event", "Graph", "Identity", "Match",
    "MemplaneError", "Receipt", "Ref", "Reply", "RequestRecord", "Session", "SessionHead", "Template", "Workflow",
    "WorkflowAction",
]  # fmt: skip
_POLL_S = 0.25
_MAX_RECONNECTS = 8
_PAGE_SIZE = 100
Json = Mapping[str, Any]


class Reply(BaseModel):
    """Of a session's turn."""

    text: str | None
    tool_calls: list[dict[str, Any]]
    message_index: int
    completion: dict[str, Any]
    """The whole chat completion."""


class _Routes:
    _root: str

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def _path(self, *steps: str, **query: object) -> str:
        if "" in steps:
            raise MemplaneError("An id is empty. Give one that the server returned.")
        path = "/".join([self._root, *(quote(step, safe="").replace(".", "%2E") for step in steps)])
        parameters = urlencode(_given(query), doseq=True)
        return f"{path}?{parameters}" if parameters else path

    def _get(self, *steps: str, **query: object) -> Any:
        return self._connection.call("GET", self._path(*steps, **query))

    def _post(self, path: str, key: str | None = None, /, **body: object) -> Any:
        headers = {} if key is None else {"idempotency-key": key}
        return self._connection.call("POST", path, to_jsonable_python(_given(body)), headers)

    def _list(self, after: str | None, limit: int | None, **query: object) -> Iterator[Any]:
        """Every `list` goes through all pages. It begins after the id `after`, and ends after `limit` items."""
        if limit is not None and limit < 1:
            raise MemplaneError("`limit` is less than 1. Leave it out to list everything.")
        return islice(self._pages(after, min(limit or _PAGE_SIZE, _PAGE_SIZE), query), limit)

    def _pages(self, after: str | None, page_size: int, query: Json) -> Iterator[Any]:
        while True:
            page = self._get(limit=page_size, after=after, **query)
            yield from page["data"]
            if not page["has_more"]:
                return
            after = page["data"][-1]["id"]


class _Requests(_Routes):
    _root = "/v1/requests"

    def get(self, id: str, *, subject: str | None = None) -> RequestRecord:
        """`id` is a reply's `x-request-id`."""
        return RequestRecord(**self._get(id, subject=subject))

    def list(
        self,
        *,
        status: RequestStatus | None = None,
        model: str | None = None,
        session: str | None = None,
        miss: str | None = None,
        subject: str | None = None,
        order: RequestOrder = "newest",
        after: str | None = None,
        limit: int | None = None,
    ) -> Iterator[RequestRecord]:
        """The recent model requests. `miss` is the cause for which their reuse stopped."""
        found = self._list(
            after, limit, status=status, model=model, session=session, miss=miss, subject=subject, order=order
        )
        return (RequestRecord(**each) for each in found)


class _Actions(_Routes):
    _root = "/v1/actions"

    def get(self, id: str, *, subject: str | None = None) -> WorkflowAction:
        return WorkflowAction(**self._get(id, subject=subject))

    def list(
        self,
        *,
        status: OpenStatus | None = None,
        template: str | None = None,
        subject: str | None = None,
        after: str | None = None,
        limit: int | None = None,
    ) -> Iterator[WorkflowAction]:
        """Those that await approval or are in doubt, newest first. Decide on one through `workflows`."""
        found = self._list(after, limit, status=status, template=template, subject=subject)
        return (WorkflowAction(**each) for each in found)


class _Templates(_Routes):
    _root = "/v1/templates"

    def list(self) -> Sequence[Template]:
        """Those that this key may submit."""
        return [Template(**each) for each in self._get()["data"]]


class _Workflows(_Routes):
    _root = "/v1/workflows"

    def submit(
        self,
        template: str,
        task: str = "",
        parameters: Json | None = None,
        *,
        subject: str | None = None,
        actions: Sequence[Call] | None = None,
        open: bool = False,
        idempotency_key: str | None = None,
    ) -> Workflow:
        body = {"template": template, "task": task, "parameters": parameters, "subject": subject, "actions": actions}
        return Workflow(**self._post(self._root, idempotency_key, open=open, **body))

    def get(self, id: str, *, subject: str | None = None) -> Workflow:
        return Workflow(**self._get(id, subject=subject))

    def list(
        self,
        *,
        status: Status | None = None,
        template: str | None = None,
        action_status: ActionStatus | None = None,
        subject: str | None = None,
        after: str | None = None,
        limit: int | None = None,
    ) -> Iterator[Workflow]:
        """Newest first. With `action_status`, only those that have such an action."""
        found = self._list(after, limit, status=status, template=template, action_status=action_status, subject=subject)
        return (Workflow(**each) for each in found)

    def wait(self, id: str, *, timeout_s: float = 600, subject: str | None = None) -> Workflow:
        """Until it has ended, or waits for a person or for your next action. Raises TimeoutError."""
        deadline_s = time.monotonic() + timeout_s
        while (workflow := self.get(id, subject=subject)).status not in (*ENDED, "waiting"):
            if time.monotonic() > deadline_s:
                raise TimeoutError(f"The workflow {id} is still {workflow.status}, and goes on.")
            time.sleep(_POLL_S)
        return workflow

    def events(self, id: str, *, after: int = 0, subject: str | None = None) -> Iterator[Event]:
        """Until it has ended. A stream that breaks is resumed."""
        num_failures = 0
        has_ended = False
        while True:
            try:
                for event in self._stream(id, after, subject):
                    after = event.number
                    num_failures = 0
                    yield event
                if has_ended:
                    return
                has_ended = (
                    self.get(id, subject=subject).status in ENDED
                )  # If so, one more stream has whatever came meanwhile.
            except MemplaneError as error:
                if (error.status or 503) < 500 or (num_failures := num_failures + 1) > _MAX_RECONNECTS:
                    raise
            time.sleep(0 if has_ended and not num_failures else _POLL_S * 2**num_failures)

    def cancel(self, id: str, *, subject: str | None = None) -> Workflow:
        return Workflow(**self._post(self._path(id, "cancel", subject=subject)))

    def act(self, id: str, call: Call, *, subject: str | None = None, idempotency_key: str | None = None) -> Action:
        """One more call of an open workflow."""
        return Action(**self._post(self._path(id, "actions", subject=subject), idempotency_key, **dict(call)))

    def close(self, id: str, *, subject: str | None = None) -> Workflow:
        return Workflow(**self._post(self._path(id, "close", subject=subject)))

    def approve(self, id: str, action: Action) -> Action:
        """Exactly the call that `action` shows."""
        return Action(**self._post(self._path(id, "actions", action.id, "approve"), digest=action.digest))

    def reject(self, id: str, action: Action, reason: str = "") -> Action:
        return Action(**self._post(self._path(id, "actions", action.id, "reject"), reason=reason))

    def resolve(self, id: str, action: Action, outcome: Literal["executed", "failed"]) -> Action:
        return Action(**self._post(self._path(id, "actions", action.id, "resolve"), outcome=outcome))

    def _stream(self, id: str, after: int, subject: str | None) -> Iterator[Event]:
        fields: dict[str, Any] = {}
        path = self._path(id, "events", subject=subject)
        with self._connection.stream("GET", path, None, {"last-event-id": str(after)}) as reply:
            for line in reply.iter_lines():
                name, _, value = line.partition(": ")
                fields[name] = value
                if not line and "data" in fields:
                    yield Event(number=fields["id"], type=fields["event"], data=json.loads(fields.pop("data")))


class _Capsules(_Routes):
    _root = "/v1/capsules"

    def add(
        self,
        text: str | None = None,
        *,
        id: str | None = None,
        subject: str | None = None,
        depends_on: Sequence[str | Ref] = (),
        valid_from: datetime | None = None,
        valid_until: datetime | None = None,
        trust: Trust | None = None,
        idempotency_key: str | None = None,
    ) -> Capsule:
        """Without `text`, a model summarises `depends_on`."""
        body = {"text": text, "id": id, "subject": subject, "depends_on": depends_on, "trust": trust}
        return Capsule(
            **self._post(self._root, idempotency_key, valid_from=valid_from, valid_until=valid_until, **body)
        )

    def get(self, id: str, *, subject: str | None = None) -> Capsule:
        return Capsule(**self._get(id, subject=subject))

    def versions(self, id: str, *, subject: str | None = None) -> Sequence[Capsule]:
        """Oldest first."""
        return [Capsule(**each) for each in self._get(id, "versions", subject=subject)["data"]]

    def list(
        self,
        *,
        subject: str | None = None,
        all_subjects: bool = False,
        depends_on: str | None = None,
        kind: Kind | Sequence[Kind] | None = None,
        status: CapsuleStatus | None = None,
        trust: Trust | None = None,
        after: str | None = None,
        limit: int | None = None,
    ) -> Iterator[Capsule]:
        """The shared ones and the subject's, newest first. `all_subjects` needs the role `curate`."""
        filters = {"depends_on": depends_on, "kind": kind, "status": status, "trust": trust}
        found = self._list(after, limit, subject=subject, all_subjects=all_subjects, **filters)
        return (Capsule(**each) for each in found)

    def graph(self, id: str, *, subject: str | None = None, limit: int | None = None) -> Graph:
        """All that was derived from it, directly or indirectly."""
        return Graph(**self._get(id, "graph", subject=subject, limit=limit))

    def search(self, query: str, *, limit: int = 10, subject: str | None = None) -> Sequence[Match]:
        found = self._post(self._path("search"), query=query, limit=limit, subject=subject)
        return [Match(**each) for each in found["data"]]

    def correct(
        self,
        id: str,
        text: str,
        *,
        if_version: int | None = None,
        valid_from: datetime | None = None,
        subject: str | None = None,
    ) -> Receipt:
        body = {"text": text, "if_version": if_version, "valid_from": valid_from, "subject": subject}
        return Receipt(**self._post(self._path(id, "correct"), **body))

    def share(self, id: str) -> Capsule:
        """A finding or a report that is `unshared`."""
        return Capsule(**self._post(self._path(id, "share")))

    def erase(self, ids: Sequence[str] | None = None, *, subject: str | None = None, dry_run: bool = False) -> Erasure:
        """These, or all of a subject's, with all that was derived from them."""
        return Erasure(**self._post("/v1/erasures", ids=ids, subject=subject, dry_run=dry_run))


class _Sessions(_Routes):
    _root = "/v1/sessions"

    def create(
        self,
        messages: Sequence[Json] = (),
        *,
        model: str | None = None,
        subject: str | None = None,
        tools: Sequence[Json] | None = None,
        policies: Json | None = None,
        idempotency_key: str | None = None,
    ) -> Session:
        body = {"messages": messages, "model": model, "subject": subject, "tools": tools, "policies": policies}
        return Session(**self._post(self._root, idempotency_key, **body))

    def get(self, id: str, *, subject: str | None = None) -> Session:
        return Session(**self._get(id, subject=subject))

    def list(
        self,
        *,
        model: str | None = None,
        subject: str | None = None,
        after: str | None = None,
        limit: int | None = None,
    ) -> Iterator[SessionHead]:
        """Newest first."""
        return (SessionHead(**each) for each in self._list(after, limit, model=model, subject=subject))

    def send(self, id: str, turn: str | Sequence[Json], **fields: Any) -> Reply:
        """A user's text, or messages. `fields` are those of a chat completion that is not streamed."""
        if fields.get("stream"):
            raise MemplaneError("`send` does not stream. Use the OpenAI client, with the session in `memplane`.")
        messages = [{"role": "user", "content": turn}] if isinstance(turn, str) else turn
        fields["memplane"] = {**(fields.get("memplane") or {}), "session": id}
        reply = self._post("/v1/chat/completions", messages=messages, **fields)
        message = reply["choices"][0]["message"]
        index = reply["memplane"]["message_index"]
        calls = message.get("tool_calls") or []
        return Reply(text=message.get("content"), tool_calls=calls, message_index=index, completion=reply)

    def direct(
        self, id: str, *directives: Directive, warm: bool = True, subject: str | None = None
    ) -> Sequence[Applied]:
        """All or none."""
        applied = self._post(self._path(id, "directives", subject=subject), directives=directives, warm=warm)
        return [Applied(**each) for each in applied["data"]]

    def fork(
        self, id: str, *, messages: int | None = None, subject: str | None = None, idempotency_key: str | None = None
    ) -> Session:
        return Session(**self._post(self._path(id, "fork", subject=subject), idempotency_key, messages=messages))

    def rollback(self, id: str, *, messages: int, subject: str | None = None) -> Session:
        return Session(**self._post(self._path(id, "rollback", subject=subject), messages=messages))

    def erase(self, id: str, *, subject: str | None = None, dry_run: bool = False) -> Erasure:
        return Erasure(**self._connection.call("DELETE", self._path(id, subject=subject, dry_run=dry_run)))


class Client:
    """By default it reads MEMPLANE_URL and MEMPLANE_API_KEY. A call that fails raises MemplaneError."""

    def __init__(self, url: str | None = None, api_key: str | None = None, *, timeout_s: float = 600) -> None:
        self._connection = Connection(url, api_key, timeout_s)
        self.requests = _Requests(self._connection)
        self.templates = _Templates(self._connection)
        self.workflows = _Workflows(self._connection)
        self.actions = _Actions(self._connection)
        self.capsules = _Capsules(self._connection)
        self.sessions = _Sessions(self._connection)

    def whoami(self) -> Identity:
        """Whose key this is, and its roles."""
        return Identity(**self._connection.call("GET", "/v1/whoami"))

    def close(self) -> None:
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def _given(values: Json) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}
