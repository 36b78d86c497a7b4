"""Reads a request's JSON. A large body is measured before it is parsed, and both happen off the event loop."""

import asyncio
import json
import re
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, NoReturn

import numpy as np
from starlette.requests import Request

from memplane.agents.workflow import without_duplicates
from memplane.wire.errors import ApiError
from memplane.wire.fair_threads import FairThreads

MAX_BYTES = 32 << 20
MAX_DEPTH = 64
MAX_VALUES = 200_000
MAX_TOKEN_IDS = 2_000_000
MAX_BYTES_PER_TENANT = 1 << 30
SMALL_BYTES = 128 << 10
MAX_DIGITS = 400
_UNSCANNED_CHARS = _SCANNED_BYTES = 1 << 20
_AS_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


class Bodies:
    def __init__(self) -> None:
        self._open_bytes = Counter[str]()
        self._threads = FairThreads("bodies", 1)

    @asynccontextmanager
    async def read(self, request: Request, tenant: str) -> AsyncIterator[tuple[bytes, Any]]:
        """Its bytes and its value, which count against the tenant until the end. Raises ApiError."""
        pieces = []
        size = 0
        try:
            async for piece in request.stream():
                pieces.append(piece)
                size += len(piece)
                self._open_bytes[tenant] += len(piece)
                if size > MAX_BYTES:
                    raise ApiError(413, f"The body is larger than {MAX_BYTES >> 20} MiB. Send less.")
                if piece and self._open_bytes[tenant] > MAX_BYTES_PER_TENANT:
                    most = MAX_BYTES_PER_TENANT >> 20
                    raise ApiError(429, f"Your open requests hold over {most} MiB. Retry when some end.", None, 1)
            body = b"".join(pieces)
            pieces.clear()
            if body:
                _need_json(request)
            if size > SMALL_BYTES:
                yield body, await asyncio.get_running_loop().run_in_executor(self._threads, parse, body)
            else:
                yield body, parse(body) if body else None
        finally:
            self._open_bytes[tenant] -= size


def _need_json(request: Request) -> None:
    # A web page can post any other type to a loopback port without the browser asking us first.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise ApiError(415, "The body must be JSON. Send the header 'Content-Type: application/json'.")


def parse(body: bytes) -> Any:
    """Raises ApiError."""
    try:
        text = body.decode(json.detect_encoding(body))
        if len(text) > _UNSCANNED_CHARS:
            _measure(text)
        value = json.loads(text, object_pairs_hook=without_duplicates, parse_constant=_refuse_constant)
        if (count := _count_values(value)) > MAX_VALUES and count - _count_token_ids(value) > MAX_VALUES:
            raise _too_many()
        if _SURROGATE.search(text):
            json.dumps(value, ensure_ascii=False).encode()  # Refuses half a pair, which nothing can store.
    except RecursionError:
        raise ApiError(400, f"The body nests deeper than {MAX_DEPTH} levels. Flatten it.") from None
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON: {error}. Correct it and send it again.") from None
    return value


def _too_many() -> ApiError:
    return ApiError(413, f"The body holds more than {MAX_VALUES:,} values, or {MAX_TOKEN_IDS:,} token ids. Send less.")


def _measure(text: str) -> None:
    """Counts what lies outside strings. The parser would hold the interpreter until it had read it all."""
    chars = np.frombuffer(text.encode().replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    counts = Counter[str]()
    is_in_string = False
    for start in range(0, len(chars), _SCANNED_BYTES):
        piece = chars[start : start + _SCANNED_BYTES]
        in_string = np.logical_xor.accumulate(piece == ord('"')) ^ is_in_string
        outside = piece[~in_string].tobytes()
        is_in_string = in_string[-1]
        counts.update({char: outside.count(ord(char)) for char in ',[{".eE'})
        # A string shows one quote here, and no token id has a point or an exponent.
        others = counts["["] + counts["{"] - 1, counts['"'] // 2, counts["."], counts["e"] + counts["E"]
        if counts[","] > MAX_VALUES + MAX_TOKEN_IDS or max(others) > MAX_VALUES:
            raise _too_many()
        if b"0" * (MAX_DIGITS + 1) in outside.translate(_AS_ZEROS):
            raise ApiError(400, f"A number in the body has more than {MAX_DIGITS} digits. Send it as text.")


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")


def _count_values(value: Any) -> int:
    """Raises RecursionError past MAX_DEPTH."""
    level = [value] if isinstance(value, dict | list) else []
    count = 0
    for _ in range(MAX_DEPTH):
        count += sum(map(len, level))
        items = (item for parent in level for item in (parent.values() if isinstance(parent, dict) else parent))
        if not (level := [item for item in items if type(item) in (dict, list)]):
            return count
    raise RecursionError


def _count_token_ids(body: Any) -> int:
    prompt = body.get("prompt") if isinstance(body, dict) else None
    prompts = prompt if isinstance(prompt, list) and prompt and isinstance(prompt[0], list) else [prompt]
    return sum(
        len(each) for each in prompts if isinstance(each, list) and set(map(type, each)) == {int} and min(each) >= 0
    )
