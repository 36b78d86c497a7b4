"""The audit log's format, and its verification. Each tenant has a chain of its own.

    digest = SHA-256([salt, payload])
    hash   = SHA-256([the previous hash, the entry without its hash, salt and payload])

Both are over canonical JSON. The chain covers only the digest, so a payload can be erased, with its salt.
"""

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel

from memplane.storage.records import digest_of

Kind = Literal["workflow", "proposal", "flag", "verdict", "notice", "effect"]


class Entry(BaseModel, extra="forbid"):
    version: Literal[1] = 1
    tenant: str
    number: int
    at_ms: int
    kind: Kind
    event: str
    workflow_id: str
    action_id: str | None
    actor: str | None
    digest: str
    hash: str
    salt: str | None
    payload: dict[str, Any] | None

    def hash_after(self, previous: str) -> str:
        return digest_of([previous, self.model_dump(exclude={"hash", "salt", "payload"})])


class Head(BaseModel):
    number: int
    hash: str


class EntryPage(BaseModel):
    data: list[Entry]
    has_more: bool
    head: Head
    """The chain's end, as it was before the page was read."""
    num_withheld: int = 0
    """Entries that come without salt and payload, since they are of a subject that the caller may not see."""


class BrokenChain(Exception):
    pass


class Verified(NamedTuple):
    head: Head
    num_erased: int


def payload_digest(salt: str | None, payload: dict[str, Any] | None) -> str:
    return digest_of([salt, payload])


def verify(entries: Iterable[Entry], known_hashes: Iterable[str] = ()) -> Verified:
    """Raises BrokenChain. `known_hashes` must be in the chain, which shows that it was not cut or rebuilt since."""
    head, num_erased, unseen = Head(number=0, hash=""), 0, set(known_hashes) - {""}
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
