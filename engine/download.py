"""Finds a model's files, and fetches them if need be. It imports neither vLLM nor torch."""

import logging
import sys
from pathlib import Path

import huggingface_hub
from blake3 import blake3
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, LocalEntryNotFoundError

from memplane.engine.config import default_model

_ALL_BUT_WEIGHTS = ["*.json", "*.txt", "*.model", "*.tiktoken", "*.jinja", "*.py"]
_UNWANTED = ["[!1]*/*", "consolidated*"]  # Other runtimes' copies of the weights. An encoder needs its 1_Pooling/.
WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".gguf")


class ModelError(Exception):
    """A model cannot be found or started. The message gives the cause and the fix."""


def local_folder(name: str, revision: str | None = None) -> Path | None:
    """None for a hub model that has yet to be fetched."""
    if Path(name).is_absolute():
        if not any((Path(name) / config).is_file() for config in ("config.json", "params.json")):
            raise ModelError(f"{name} holds no config.json. Give the folder of a Hugging Face model, or a hub name.")
        return Path(name)
    try:
        folder = _snapshot(name, revision, local_files_only=True)
    except (LocalEntryNotFoundError, HFValidationError):
        return None
    return folder if weight_files(folder) else None


def model_folder(name: str, revision: str | None = None, *, with_weights: bool = True) -> Path:
    """The folder of a local or hub model. The hub is asked only for a model that is not in its cache."""
    if folder := local_folder(name, revision):
        return folder
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        # As in Transformers, the config names the commit. A mirror's index may name a later one than it holds.
        commit = Path(huggingface_hub.hf_hub_download(name, "config.json", revision=revision)).parent.name
        folder = _snapshot(name, commit, local_files_only=False, with_weights=with_weights)
    except (HfHubHTTPError, HFValidationError, OSError) as error:
        raise ModelError(
            f"The model '{name}' is not a folder, and the Hugging Face hub did not supply it ({type(error).__name__}). "
            "Check its spelling, the network and, for a gated model, HF_TOKEN."
        ) from None
    if with_weights and not weight_files(folder):
        raise ModelError(f"The hub's '{name}' has no safetensors weights. Download it yourself, and give its folder.")
    return folder


def weight_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.suffix in WEIGHT_SUFFIXES)


def weight_digests(folder: Path) -> list[str]:
    return sorted(blake3(max_threads=blake3.AUTO).update_mmap(path).hexdigest() for path in weight_files(folder))


def _snapshot(name: str, revision: str | None, *, local_files_only: bool, with_weights: bool = True) -> Path:
    return Path(
        huggingface_hub.snapshot_download(
            name,
            revision=revision,
            allow_patterns=[*_ALL_BUT_WEIGHTS, "*.safetensors"] if with_weights else _ALL_BUT_WEIGHTS,
            ignore_patterns=_UNWANTED,
            local_files_only=local_files_only,
        )
    )


if __name__ == "__main__":
    try:
        print(model_folder(sys.argv[1] if sys.argv[1:] else default_model().name))
    except ModelError as error:
        sys.exit(str(error))
