"""What all stored records have in common: ids, digests, and how a request about one is turned down."""

import hashlib
import json
import secrets
from typing import Annotated, Any

from pydantic import Field

Name = Annotated[str, Field(min_length=1, max_length=256)]


class Refusal(Exception):
    """A request that is turned down, with the HTTP status that fits. The message gives the cause and the fix."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(status, message)
        self.status, self.message = status, message


def new_id(kind: str) -> str:
    return f"{kind}_{secrets.token_hex(12)}"


def canonical(value: Any) -> bytes:
    return json.dumps(value, sort_keys=True, separators=(",", ":"), ensure_ascii=False, allow_nan=False).encode()


def digest_of(value: Any) -> str:
    return hashlib.sha256(canonical(value)).hexdigest()


def key_reused() -> Refusal:
    return Refusal(409, "This Idempotency-Key was used with another body. Send the same body, or use a new key.")
