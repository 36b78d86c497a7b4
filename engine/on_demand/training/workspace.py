"""The folder in which a training run keeps its work, so that it can be stopped at any moment and resumed."""

import fcntl
import io
import os
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save

from memplane.engine.download import ModelError
from memplane.engine.on_demand.training.gains import Examples

_FORMAT = 2


def write_whole(path: Path, content: bytes) -> None:
    partial = path.with_name(f"{path.name}.partial")
    with partial.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


class Workspace:
    def __init__(self, folder: Path, job: str) -> None:
        """`job` is a digest of all that decides the result."""
        self.folder = folder
        label = f"job-{_FORMAT}-{job}"
        folder.mkdir(exist_ok=True)
        if any(folder.iterdir()) and not (folder / label).exists():
            raise ModelError(
                f"{folder} holds a run with another model, text or options. "
                "Repeat that command, delete the folder, or give another --out."
            )
        self._lock = (folder / label).open("a")
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ModelError(f"Another run is using {folder}. Wait for it, or give another --out.") from None

    def has(self, passage: int) -> bool:
        return self._path(passage).exists()

    def put(self, passage: int, examples: Examples) -> None:
        write_whole(self._path(passage), save(examples._asdict()))

    def get(self, passages: list[int], device: str) -> Examples:
        parts = [Examples(**load_file(self._path(passage))) for passage in passages]
        return Examples(*(torch.cat(column).to(device) for column in zip(*parts, strict=True)))

    def save_checkpoint(self, state: dict[str, Any]) -> None:
        content = io.BytesIO()
        torch.save(state, content)
        write_whole(self.folder / "checkpoint.pt", content.getvalue())

    def load_checkpoint(self) -> dict[str, Any] | None:
        path = self.folder / "checkpoint.pt"
        return torch.load(path, "cpu", weights_only=True) if path.exists() else None

    def remove(self) -> None:
        shutil.rmtree(self.folder)

    def close(self) -> None:
        self._lock.close()

    def _path(self, passage: int) -> Path:
        return self.folder / f"{passage}.safetensors"
