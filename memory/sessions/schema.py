"""Sessions and directives as callers write and see them. It needs pydantic alone."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, Field, model_validator

from memplane.storage.records import Name

MAX_MESSAGES = 10_000
MAX_LOG_ENTRIES = 20_000
MAX_SESSION_CHARS = 32 << 20
MAX_DIRECTIVES = 32
MAX_PINS = 16
DEFAULT_TTL_S = 300.0
MAX_TTL_S = 24 * 3600

Op = Literal["pin", "release", "prefetch", "scratch", "drop", "replace", "summarize"]
Mode = Literal["recompute", "splice"]
Status = Literal["active", "scratch", "dropped", "replaced", "cut", "summarized", "stale", "erased"]
EDITS = ("drop", "replace", "summarize", "cut")
Count = Annotated[int, Field(ge=0, le=1 << 30, strict=True)]
_FIELDS = {"ttl_s": ("pin",), "content": ("replace",), "mode": EDITS}
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")


def check_message(message: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(message.get("role"), str):
        raise ValueError("A message needs a `role`")
    calls = message.get("tool_calls") or []
    if not isinstance(calls, list) or not all(isinstance(call, dict) and "function" in call for call in calls):
        raise ValueError("`tool_calls` must be a list of objects, each with a `function`")
    for part in content if isinstance(content := message.get("content"), list) else ():
        if not isinstance(part, str) and not (isinstance(part, dict) and part.get("type") in _TEXT_PARTS):
            raise ValueError("Sessions and directives take only text. Send media in a request without them")
    return message


Messages = Annotated[list[Annotated[dict[str, Any], AfterValidator(check_message)]], Field(max_length=MAX_MESSAGES)]


class Directive(BaseModel, extra="forbid", frozen=True):
    op: Op
    messages: tuple[Count, Count] | None = Field(default=None, description="[FIRST, END), counted from 0.")
    ttl_s: float | None = Field(
        default=None,
        gt=0,
        le=MAX_TTL_S,
        strict=True,
        description="For `pin`: how many seconds it lasts. By default, 300.",
    )
    content: str | None = Field(default=None, description="For `replace`: the new text.")
    mode: Mode | None = Field(
        default=None, description="For `drop`, `replace` and `summarize`. By default, `recompute`."
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.messages is None and self.op not in ("pin", "release", "prefetch"):
            raise ValueError(f"`{self.op}` needs `messages`: [FIRST, END]")
        if self.messages and self.messages[0] >= self.messages[1]:
            raise ValueError("`messages` is empty. END is the index after the last message")
        if self.op == "replace" and self.content is None:
            raise ValueError("`replace` needs `content`")
        for name, ops in _FIELDS.items():
            if getattr(self, name) is not None and self.op not in ops:
                raise ValueError(f"`{self.op}` takes no `{name}`")
        return self


Directives = Annotated[list[Directive], Field(max_length=MAX_DIRECTIVES)]


class Applied(BaseModel):
    """A directive as it was carried out. Its counts are of tokens."""

    number: int = Field(description="Its place in the session's log, counted from 0.")
    op: Op | Literal["cut", "rollback"]
    messages: tuple[int, int] | None = Field(description="Its range, as [FIRST, END).")
    source: Literal["request", "policy"] = "request"
    mode: Mode | None = Field(default=None, description="A splice that finds no KV to move becomes `recompute`.")
    created_at: float
    expires_at: float | None = Field(default=None, description="When a pin ends.")
    capsules: list[str] = Field(default=[], description="The summaries that it made.")
    is_undone: bool = Field(default=False, description="Whether a rollback has undone it.")
    kept: int = Field(default=0, description="Tokens before the edit or the scratch, or tokens pinned.")
    dropped: int = Field(default=0, description="Tokens taken out, or those from the scratch on.")
    recomputed: int = Field(default=0, description="Tokens that must be prefilled because of it.")
    moved: int = Field(default=0, description="Tokens whose KV a splice moved.")


class CutToolOutput(BaseModel, extra="forbid", frozen=True):
    after_turns: int = Field(
        default=2,
        ge=1,
        le=MAX_MESSAGES,
        strict=True,
        description="Cut a tool's result once this many replies follow it.",
    )
    keep_chars: Count = Field(default=200, description="How many of its characters to keep.")
    mode: Mode = "recompute"


class Summarize(BaseModel, extra="forbid", frozen=True):
    at: float = Field(default=0.8, gt=0, le=1, description="The share of the context that sets it off.")
    keep_turns: int = Field(
        default=2,
        ge=0,
        le=MAX_MESSAGES,
        strict=True,
        description="How many of the last replies to keep, with what they answered.",
    )
    mode: Mode = "recompute"


class Policies(BaseModel, extra="forbid", frozen=True):
    cut_tool_output: CutToolOutput | None = None
    summarize: Summarize | None = None
    scopes: bool = Field(
        default=False,
        strict=True,
        exclude_if=lambda value: not value,
        description="Hide <think> and <scratch> spans anywhere in a reply, and unwrap <final>.",
    )


class NewSession(BaseModel, extra="forbid", frozen=True):
    model: Name | None = Field(default=None, description="For each turn that names none. By default, the first model.")
    subject: Name | None = Field(
        default=None, description="The end user whom it concerns. Later calls must name it too."
    )
    messages: Messages = Field(default=[], description="Chat messages to begin with, such as a system prompt.")
    tools: list[dict[str, Any]] | None = Field(default=None, description="The tools of each turn that gives none.")
    policies: Policies = Field(default=Policies(), description="What the server edits by itself as the session grows.")


class SessionDirectives(BaseModel, extra="forbid", frozen=True):
    directives: Directives = Field(min_length=1, description="Up to 32, carried out in order.")
    warm: bool = Field(default=True, description="Compute the edited context in the background.")


class Fork(BaseModel, extra="forbid", frozen=True):
    messages: Count | None = Field(default=None, description="How many messages to take. By default, all.")


class Rollback(BaseModel, extra="forbid", frozen=True):
    messages: Count = Field(description="How many messages to keep.")


class ShownMessage(BaseModel, extra="allow"):
    """With the fields of a chat message, as the model now sees it."""

    index: int = Field(description="Its number, as ranges count it. No edit changes that.")
    status: Status
    role: str
    content: Any = None


class SessionHead(BaseModel):
    id: str
    model: str
    subject: str | None
    policies: Policies
    forked_from: str | None = Field(description="The id of the session that it was forked from.")
    num_messages: int
    created_at: float
    updated_at: float


class Session(SessionHead):
    messages: list[ShownMessage]


class SessionPage(BaseModel):
    data: list[SessionHead]
    has_more: bool


class AppliedPage(BaseModel):
    data: list[Applied]
    has_more: bool
