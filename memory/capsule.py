"""Capsules as callers write and see them. It needs pydantic alone."""

import re
from datetime import UTC, datetime
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import AfterValidator, BaseModel, Field, model_validator

from memplane.storage.records import Name

MAX_TEXT_CHARS = 100_000
MAX_DOCUMENT_CHARS = 2_000_000
MAX_SOURCES = 2000
MAX_ENTITIES = 64
ID_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9_.:-]{0,127}$"

Trust = Literal["trusted", "untrusted"]
Status = Literal["valid", "stale", "expired", "upcoming", "unshared"]
Kind = Literal["note", "document", "passage", "summary", "finding", "transcript"]
_SOURCES_HELP = "Its sources, as ids or as `{id, version}`. A version that is no longer current gets a 409."
_FROM_HELP = "When it begins to hold, as Unix time or ISO 8601, by default in UTC."
_UNTIL_HELP = "When it expires, as Unix time or ISO 8601, by default in UTC."
_TRUST_HELP = "Only a key with the role `curate` writes trusted capsules. Prompts label the others."
_ENTITIES_HELP = "Names that searches also match. By default, the identifiers and names in its text."
_VERSION_HELP = "Answer 409 unless the capsule is at this version."
_OWN_SUBJECT_HELP = "The capsule's subject, if it has one."
_ENTITY = re.compile(r"\b[A-Za-z]{1,20}[-_]?\d[\w-]{0,40}|\b[A-Z][a-z]{1,30}(?: ?[A-Z][a-z]{1,30}){1,4}")


def _has_words(text: str) -> str:
    if not text.strip():
        raise ValueError("It is empty. Give it some text")
    return text


def _with_zone(moment: datetime) -> datetime:
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


Id = Annotated[str, Field(pattern=ID_PATTERN)]
Version = Annotated[int, Field(ge=1, lt=1 << 31, strict=True)]
Text = Annotated[str, Field(max_length=MAX_TEXT_CHARS), AfterValidator(_has_words)]
DocumentText = Annotated[str, Field(max_length=MAX_DOCUMENT_CHARS), AfterValidator(_has_words)]
Time = Annotated[datetime, AfterValidator(_with_zone), Field(description="Unix time, or ISO 8601; by default in UTC.")]
Entities = Annotated[list[Name], Field(max_length=MAX_ENTITIES)]
Origin = Annotated[str, Field(min_length=1, max_length=4096)]


class Ref(BaseModel, extra="forbid", frozen=True):
    id: Id
    version: Version


Sources = Annotated[list[Id | Ref], Field(max_length=MAX_SOURCES, description="With a version, it must be current.")]


class Author(NamedTuple):
    tenant: str
    key_name: str | None = None
    may_curate: bool = True


class Capsule(BaseModel):
    id: str
    version: int
    kind: Kind
    subject: str | None
    text: str = Field(description="For a document, only its name. Its passages hold its words.")
    status: Status
    trust: Trust
    valid_from: float | None
    valid_until: float | None
    depends_on: list[str] = Field(description="The ids of the capsules that it was derived from.")
    based_on: list[Ref] = Field(description="The versions of `depends_on` from which this one was made.")
    position: int | None = Field(description="For a passage, its place in the document.")
    entities: list[str] = Field(description="Identifiers and names that searches also match.")
    provenance: dict[str, str] = Field(description="The key, source, model or workflow that it came from.")
    created_at: float
    updated_at: float

    @property
    def ref(self) -> Ref:
        return Ref(id=self.id, version=self.version)


class Match(Capsule):
    relevance: float = Field(description="How well it matches the query: 70% by meaning, and 30% by words.")
    copies: list[str] = Field(default=[], description="Other capsules with the same text. Correct or erase them too.")


class CapsulePage(BaseModel):
    data: list[Capsule]
    has_more: bool


class MatchPage(BaseModel):
    data: list[Match]
    has_more: bool


class NewCapsule(BaseModel, extra="forbid", frozen=True):
    text: Text | None = Field(
        default=None, description="What to remember. Without it, a model summarises `depends_on`."
    )
    id: Id | None = Field(default=None, description="Up to 128 letters, digits and `_.:-`. By default, a random one.")
    subject: Name | None = Field(default=None, description="The end user whom it concerns. Without one, it is shared.")
    depends_on: Sources = Field(default=[], description=_SOURCES_HELP)
    valid_from: Time | None = Field(default=None, description=_FROM_HELP)
    valid_until: Time | None = Field(default=None, description=_UNTIL_HELP)
    trust: Trust | None = Field(default=None, description=_TRUST_HELP)
    entities: Entities | None = Field(default=None, description=_ENTITIES_HELP)
    source: Origin | None = Field(default=None, description="Where it comes from, for its provenance.")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.text is None and not self.depends_on:
            raise ValueError("There is nothing to store. Give `text`, or `depends_on` for a summary")
        return self


class Correction(BaseModel, extra="forbid", frozen=True):
    """What is left out stays as it was, but for `entities`, and an end of its window that has passed."""

    text: DocumentText = Field(description="The new text. For a document, all of it.")
    if_version: Version | None = Field(default=None, description=_VERSION_HELP)
    subject: Name | None = Field(default=None, description=_OWN_SUBJECT_HELP)
    depends_on: Sources | None = Field(default=None, description=_SOURCES_HELP)
    valid_from: Time | None = Field(default=None, description=_FROM_HELP)
    valid_until: Time | None = Field(default=None, description=_UNTIL_HELP)
    trust: Trust | None = Field(default=None, description=_TRUST_HELP)
    entities: Entities | None = Field(default=None, description=_ENTITIES_HELP)
    source: Origin | None = Field(default=None, description="Where the new text comes from, for its provenance.")


class Withdrawal(BaseModel, extra="forbid", frozen=True):
    if_version: Version | None = Field(default=None, description=_VERSION_HELP)
    subject: Name | None = Field(default=None, description=_OWN_SUBJECT_HELP)


class NewDocument(BaseModel, extra="forbid", frozen=True):
    name: Origin = Field(description="Its path or title. Sending a name again corrects what has changed.")
    text: DocumentText = Field(description="Markdown or plain text.")
    subject: Name | None = Field(default=None, description="The end user whom it concerns. Without one, it is shared.")
    trust: Trust = Field(default="untrusted", description=_TRUST_HELP)


class Listing(BaseModel, extra="forbid", frozen=True):
    subject: Name | None = Field(default=None, description="List this end user's capsules beside the shared ones.")
    all_subjects: bool = Field(default=False, description="List every subject's too. It needs the role `curate`.")
    depends_on: str | None = Field(default=None, description="Only those made directly from this capsule.")
    kind: list[Kind] = Field(default=[], description="Only those of these kinds. It may be repeated.")
    status: Status | None = Field(default=None, description="Only those with this status.")
    trust: Trust | None = Field(default=None, description="Only those with this label.")
    limit: int = Field(default=20, ge=1, le=100, description="The most items in a page.")
    after: str | None = Field(default=None, description="For the next page, the `id` of the last item of this one.")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.subject and self.all_subjects:
            raise ValueError("Give either `subject` or `all_subjects`")
        return self


class Search(BaseModel, extra="forbid", frozen=True):
    query: Text = Field(description="Of a long one, the first 1,000 and the last 3,000 characters count.")
    limit: int = Field(default=10, ge=1, le=100, strict=True, description="The most results.")
    subject: Name | None = Field(default=None, description="Search this end user's capsules beside the shared ones.")


class Recall(BaseModel, extra="forbid", frozen=True):
    limit: int = Field(default=4, ge=1, le=100, strict=True)
    """How many of the best matches to take."""


class PassageCounts(BaseModel):
    added: int = 0
    corrected: int = 0
    removed: int = 0
    unchanged: int = 0


class Receipt(BaseModel):
    id: str
    version: int
    stale: list[str] = Field(
        default=[], description="The capsules that went stale, and the sessions that had read the old version."
    )
    chunks_purged: int = Field(default=0, description="How many chunks of KV were removed, on the nodes that answered.")
    pending_nodes: list[str] = Field(
        default=[], description="Nodes that have not confirmed the purge. They will not serve the old KV."
    )
    claimed_actions: list[str] = Field(default=[], description="Calls that had been sent on the old version.")
    passages: PassageCounts | None = Field(
        default=None, exclude_if=lambda value: value is None, description="For a document, what became of its passages."
    )


class ErasureRequest(BaseModel, extra="forbid", frozen=True):
    subject: Name | None = Field(default=None, description="Erase all that is this end user's.")
    ids: list[Id] | None = Field(
        default=None, min_length=1, max_length=10_000, description="Or erase these capsules and sessions."
    )
    dry_run: bool = Field(default=False, strict=True, description="Only say what it would take.")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.subject is None) == (self.ids is None):
            raise ValueError("Give either `subject` or `ids`")
        return self


class Erasure(BaseModel):
    id: str | None = Field(description="A dry run has none.")
    status: Literal["pending", "completed", "dry_run"]
    erased: list[str] = Field(description="The ids of the capsules, sessions and workflows that are erased.")
    derived: list[str] = Field(description="Those of `erased` that go only because they came from what was named.")
    redacted: list[str] = Field(
        description="Other sessions and workflows, which lost only what a model wrote from those."
    )
    pending_nodes: list[str] = Field(
        description="Nodes whose disks have not confirmed, and `shared` for the shared tier."
    )
    retained: list[str] = Field(description="The kinds of trace that remain.")


def find_entities(text: str) -> list[str]:
    """Identifiers, and names of two words or more."""
    return list(dict.fromkeys(_ENTITY.findall(text)))[:MAX_ENTITIES]
