"""Leaves room on a GPU for the connector, which allocates after vLLM has given all that was free to its cache."""

from typing import Any

from vllm.engine.arg_utils import EngineArgs

from memplane.engine.download import ModelError
from memplane.kvpool.config import Codec

_WINDOW_BYTES = 128 << 20  # For loads straight from disk.
_SPLICE_BYTES = 32 << 20
_CALIBRATION_BYTES = 32 << 20
_CODEC_BYTES = 2 * (192 << 20)  # Whole blocks and splices each have a coded copier.
_SPARE_BYTES = 64 << 20  # For the code of our kernels, their tables, and the allocator's rounding.


def connector_bytes(codec: Codec) -> int:
    coding = 0 if codec == "exact" else _CODEC_BYTES
    return _WINDOW_BYTES + _SPLICE_BYTES + _CALIBRATION_BYTES + coding + _SPARE_BYTES


def install(args: EngineArgs) -> None:
    if args.worker_extension_cls:
        raise ModelError("engine_args: on a GPU, memplane's own class takes `worker_extension_cls`. Remove it.")
    args.worker_extension_cls = f"{__name__}.{ConnectorMemoryReserve.__name__}"


class ConnectorMemoryReserve:
    """vLLM mixes this into its worker, whichever that is."""

    def init_worker_extension(self: Any) -> None:
        """Called once the worker knows its budget, and before it loads the model."""
        from vllm.v1.worker.extensible_kv_cache import KV_CACHE_MARGIN_FLOOR_BYTES

        codec = self.vllm_config.kv_transfer_config.kv_connector_extra_config["codec"]
        # By default the budget is the whole device, and so more than is free. Lowering that would change nothing.
        within_reach = self.init_snapshot.free_memory - KV_CACHE_MARGIN_FLOOR_BYTES
        self.requested_memory = min(self.requested_memory, within_reach) - connector_bytes(codec)
        resolve = self._resolve_requested_memory  # vLLM asks again where its cache cannot grow, as under WSL 2.
        self._resolve_requested_memory = lambda: min(resolve(), within_reach) - connector_bytes(codec)
