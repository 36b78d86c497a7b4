"""Carries the reason why a deployment did not start to the launcher, which Serve gives only a traceback."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from pydantic import ValidationError


@contextmanager
def explained(subject: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        reason = error.errors()[0]["msg"] if isinstance(error, ValidationError) else str(error) or repr(error)
        raise RuntimeError(f"<reason>'{subject}' did not start: {' '.join(reason.split())}</reason>") from error


def find_reason(status_message: str) -> str:
    reasons = re.findall(r"RuntimeError: <reason>(.*?)</reason>", status_message)
    return reasons[-1] if reasons else status_message.strip().splitlines()[-1]
