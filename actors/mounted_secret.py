"""The chart's Secret, as a volume. A pod's variables are fixed at its start, and the volume follows each change."""

import base64
import hashlib
import os
from pathlib import Path

FOLDER_VARIABLE = "MEMPLANE_SECRET_FOLDER"


def load_secret() -> None:
    """Each key becomes a variable of this process, and of those that it starts."""
    os.environ |= {name: os.fsdecode(value) for name, value in _read().items() if b"\0" not in value}


def secret_digest() -> str:
    """As `memplane.secretDigest` in the chart."""
    lines = (f"{name}={base64.b64encode(value).decode()};" for name, value in sorted(_read().items()))
    return hashlib.sha256("".join(lines).encode()).hexdigest()


def _read() -> dict[str, bytes]:
    if FOLDER_VARIABLE not in os.environ:
        return {}
    return {path.name: path.read_bytes() for path in Path(os.environ[FOLDER_VARIABLE]).iterdir() if path.is_file()}
