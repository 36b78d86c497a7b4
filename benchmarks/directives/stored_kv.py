"""Reads the first layer's keys and values of a prompt back from a pool's disk."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from memplane.benchmarks.model_files import KvShape

BLOCK_TOKENS = 32


def first_layer(
    folder: Path, shape: KvShape, flush: Callable[[], object], store: Callable[[], object]
) -> NDArray[np.float32]:
    """Of the longest chain that `store` begins, as [tokens, heads, channels]. The cache is in float32."""
    flush()
    before = _manifest(folder).keys()
    store()
    flush()
    rows = _manifest(folder)
    chains = dict[bytes, list[dict[str, Any]]]()

    def chain(key: bytes) -> list[dict[str, Any]]:
        if key not in chains:
            chains[key] = [*(chain(parent) if (parent := rows[key]["parent"]) in rows else []), rows[key]]
        return chains[key]

    blocks = []
    block_bytes = BLOCK_TOKENS * shape.token_bytes
    for row in max((chain(key) for key in rows if key not in before), key=len):
        with (folder / f"chunks-{row['file']:04}.kv").open("rb") as file:
            content = os.pread(file.fileno(), row["bytes"] // block_bytes * block_bytes, row["offset"])
        chunk = np.frombuffer(content, np.float32).reshape(
            -1, shape.layers, shape.heads, BLOCK_TOKENS, 2 * shape.head_size
        )
        blocks.append(chunk[:, 0].swapaxes(1, 2).reshape(-1, shape.heads, 2 * shape.head_size))
    return np.concatenate(blocks)


def _manifest(folder: Path) -> dict[bytes, dict[str, Any]]:
    rows = pa.ipc.open_stream((folder / "manifest.arrows").read_bytes()).read_all().to_pylist()
    return {key: row for key, row in {row["key"]: row for row in rows}.items() if row["bytes"]}
