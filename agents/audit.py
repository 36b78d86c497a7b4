"""The audit log's format, and its verification. Each tenant has a chain of its own.

    digest = SHA-256([salt, payload])
    hash   = SHA-256([the previous hash, the entry without its hash, salt and payload])

Both are over canonical JSON. The chain covers only the digest, so a payload can be erased, with its salt.
"""

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, Field

from memplane.storage.records import digest_of

Kind = Literal["workflow", "proposal", "flag", "verdict", "notice", "effect"]


class Entry(BaseModel, extra="forbid"):
    version: Literal[1] = 1
    tenant: str
    number: int = Field(description="Its place in the tenant's chain, counted from 1.")
    at_ms: int
    kind: Kind
    event: str = Field(description="What happened, such as `proposed`, `allowed`, `denied` or `executed`.")
    workflow_id: str
    action_id: str | None
    actor: str | None = Field(description="The name of the key, or the check, that caused it.")
    digest: str = Field(description="The SHA-256 of `salt` and `payload`. See docs/contributing/formats.md#audit-log.")
    hash: str = Field(description="The SHA-256 of the previous entry's hash and this entry.")
    salt: str | None = Field(description="Random, so that the digest gives nothing away. Null if `payload` is.")
    payload: dict[str, Any] | None = Field(
        description="Its task, arguments or result. Null if it is erased, or hidden from this key."
    )

    def hash_after(self, previous: str) -> str:
        return digest_of([previous, self.model_dump(exclude={"hash", "salt", "payload"})])


class Head(BaseModel):
    number: int = Field(description="The number of the chain's last entry, or 0.")
    hash: str = Field(description="The hash of that entry.")


class EntryPage(BaseModel):
    data: list[Entry]
    has_more: bool
    head: Head = Field(description="The chain's end, as it was before the page was read.")
    num_withheld: int = Field(
        default=0,
        description="How many entries lack their salt and payload, because this key may not see their subject.",
    )


class BrokenChain(Exception):
    pass


class Verified(NamedTuple):
    head: Head
    num_erased: int


def payload_digest(salt: str | None, payload: dict[str, Any] | None) -> str:
    return digest_of([salt, payload])


def verify(entries: Iterable[Entry], known_hashes: Iterable[str] = ()) -> Verified:
    """Raises BrokenChain. `known_hashes` must be in the chain, which shows that it was not cut or rebuilt since."""
    head = Head(number=0, hash="")
    num_erased = 0
    unseen = set(known_hashes) - {""}
    for entry in entries:
        if entry.number != head.number + 1:
            raise BrokenChain(f"entry {head.number + 1} is missing, and {entry.number} stands in its place")
        if entry.hash != entry.hash_after(head.hash):
            raise BrokenChain(f"entry {entry.number} has been changed")
        if entry.salt is None and entry.payload is None:
            num_erased += 1
        elif entry.digest != payload_digest(entry.salt, entry.payload):
            raise BrokenChain(f"the payload of entry {entry.number} has been changed")
        head = Head(number=entry.number, hash=entry.hash)
        unseen.discard(entry.hash)
    if unseen:
        raise BrokenChain(f"it ends at entry {head.number} without the hash {min(unseen)}, so it was cut or rebuilt")
    return Verified(head, num_erased)
