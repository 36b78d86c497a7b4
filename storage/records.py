"""What all stored records have in common: ids and digests."""

import hashlib
import json
import secrets
from typing import Annotated, Any

from pydantic import Field

from memplane.wire.errors import ApiError

Name = Annotated[str, Field(min_length=1, max_length=256)]


def new_id(kind: str) -> str:
    return f"{kind}_{secrets.token_hex(12)}"


def canonical(value: Any) -> bytes:
    return json.dumps(value, sort_keys=True, separators=(",", ":"), ensure_ascii=False, allow_nan=False).encode()


def digest_of(value: Any) -> str:
    return hashlib.sha256(canonical(value)).hexdigest()


def key_reused() -> ApiError:
    return ApiError(409, "This Idempotency-Key was used with another body. Send the same body, or use a new key.")
