"""One version of a capsule in an export. All but its id and its text may be left out."""

from typing import Annotated, Self

from pydantic import BaseModel, Field, model_validator

from memplane.memory.capsule import MAX_SOURCES, Entities, Id, Kind, Origin, Ref, Status, Text, Trust, Version
from memplane.storage.records import Name

MAX_CAPSULES_AT_ONCE = 500
Seconds = Annotated[float, Field(gt=-1e11, lt=1e12, allow_inf_nan=False)]


class Record(BaseModel, extra="forbid", frozen=True):
    """One version of a capsule, with the fields of `Capsule`. Only `id` and `text` are required."""

    id: Id
    text: Text
    version: Version = 1
    kind: Kind = "note"
    subject: Name | None = None
    status: Status = "valid"
    trust: Trust = "untrusted"
    valid_from: Seconds | None = None
    valid_until: Seconds | None = None
    depends_on: list[Id] = Field(default=[], max_length=MAX_SOURCES)
    based_on: list[Ref] = Field(default=[], max_length=MAX_SOURCES)
    position: int | None = Field(default=None, ge=0, lt=1 << 31)
    entities: Entities | None = None
    provenance: dict[Name, Origin] = Field(default={}, max_length=32)
    created_at: Seconds | None = None
    updated_at: Seconds | None = None

    @property
    def source_ids(self) -> list[str]:
        return [ref.id for ref in self.based_on] or self.depends_on

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(set(self.source_ids)) < len(self.source_ids):
            raise ValueError("It names a source twice")
        if self.based_on and self.depends_on and set(self.depends_on) != set(self.source_ids):
            raise ValueError("`depends_on` and `based_on` name different capsules")
        if self.kind == "document" and self.source_ids:
            raise ValueError("A document depends on nothing")
        if self.valid_from is not None and self.valid_until is not None and self.valid_until <= self.valid_from:
            raise ValueError("`valid_until` is not after `valid_from`")
        return self


class Import(BaseModel, extra="forbid", frozen=True):
    capsules: list[Record] = Field(
        description="The `data` of an export: a record for each version, of up to 500 capsules."
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len({record.id for record in self.capsules}) > MAX_CAPSULES_AT_ONCE:
            raise ValueError(f"Send at most {MAX_CAPSULES_AT_ONCE} capsules at once")
        return self


class Imported(BaseModel):
    added: int = Field(description="How many capsules were new.")
    present: int = Field(description="How many were here already, and were skipped.")
