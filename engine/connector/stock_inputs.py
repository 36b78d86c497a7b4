"""Digests of what shapes a request's KV beside its tokens. vLLM knows these by names, which can be reused."""

import argparse
import logging
from pathlib import Path

from vllm.config import LoRAConfig
from vllm.lora.request import LoRARequest
from vllm.multimodal.hasher import MultiModalHasher
from vllm.multimodal.inputs import MultiModalFeatureSpec

from memplane.engine.adapters import adapter_digest
from memplane.engine.download import ModelError

logger = logging.getLogger(__name__)
_HASH_OF_CONTENT = "content:"
_DIGEST = "memplane_digest"


def media_digest(item: MultiModalFeatureSpec) -> str | None:
    """None if its caller named it, or supplied its tensors: vLLM's caches may then put another item in its place.

    A caller's name can pass for a hash of content, where it comes with options. So the tensors are hashed too.
    """
    is_hashed = item.mm_hash and item.mm_hash.startswith(_HASH_OF_CONTENT)
    if not is_hashed or item.skip_mm_cache or item.is_metadata_only or item.data is None:
        return None
    known = vars(item.data)  # While vLLM caches an item, each request that has it gets the same object.
    if _DIGEST not in known:
        known[_DIGEST] = MultiModalHasher.hash_kwargs("blake3", **item.data.get_data())
    return f"{item.mm_hash}:{known[_DIGEST]}"


class AdapterDigests:
    """vLLM reads an adapter's folder again whenever it likes, and keeps KV from before under the same name.

    So an adapter is pooled only for as long as its files are those that were there when it was first loaded.
    """

    def __init__(self, config: LoRAConfig) -> None:
        self._settings = argparse.Namespace(
            lora_dtype=config.lora_dtype,
            lora_target_modules=(config.target_modules, config.enable_embedding_modules),
            enable_tower_connector_lora=config.enable_tower_connector_lora,
        )
        self._stamps: dict[str, object] = {}
        self._digests: dict[tuple[str, bool], str] = {}
        self._unpooled_paths: set[str] = set()
        self._replaced_ids: set[int] = set()

    def note_load(self, adapter: LoRARequest) -> None:
        """Call before the workers read it."""
        if adapter.load_inplace:
            self._replaced_ids.add(adapter.lora_int_id)
        self.digest(adapter)

    def digest(self, adapter: LoRARequest) -> str | None:
        path = adapter.lora_path
        if path in self._unpooled_paths or adapter.lora_int_id in self._replaced_ids:
            return None
        key = path, adapter.is_3d_lora_weight
        try:
            stamp = _stamp(Path(path))
            if self._stamps.setdefault(path, stamp) == stamp:
                if key not in self._digests:
                    self._digests[key] = adapter_digest(adapter, self._settings)
                return self._digests[key]
            cause = "its files have changed since it was loaded"
        except (ModelError, OSError):
            cause = "it is not a folder on this machine"
        logger.warning("The adapter at %s does not use the KV pool, because %s.", path, cause)
        self._unpooled_paths.add(path)
        return None


def _stamp(folder: Path) -> object:
    statuses = [path.stat() for path in sorted(folder.glob("adapter_*"))]
    return [(status.st_ino, status.st_size, status.st_ctime_ns) for status in statuses]
