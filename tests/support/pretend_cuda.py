"""A stand-in for an NVIDIA GPU, under which vLLM chooses its backends and lays out its cache as it would on one.

The platform is vLLM's own, told its device's capability. Its compiled kernels are missing and nothing runs a model.
Tensors lie in host memory. Importing this settles the process's platform, so it needs a process of its own.
"""

# ruff: noqa: E402

import itertools
import sys
from types import ModuleType, SimpleNamespace
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

for name in ("_C_stable_libtorch", "_flashmla_C", "_flashmla_extension_C"):
    sys.modules[f"vllm.{name}"] = ModuleType(name)
for name in ("_vllm_fa2_C", "_vllm_fa3_C"):
    sys.modules[f"vllm.vllm_flash_attn.{name}"] = ModuleType(name)
# What vLLM's layers look up as they are built. None of it bears on the cache.
for name in (
    "cutlass_scaled_mm_supports_fp8",
    "cutlass_scaled_mm_supports_block_fp8",
    "cutlass_scaled_mm_supports_fp4",
):
    setattr(torch.ops._C, name, lambda capability: True)
for name in ("silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul", "relu_squared"):
    setattr(torch.ops._C, name, None)
sys.modules["nixl_ep"] = None
sys.modules["tokenspeed_mla"] = mock.Mock(__spec__=mock.Mock())  # It would compile for twenty seconds.

import vllm.platforms
from vllm.platforms.cuda import NonNvmlCudaPlatform
from vllm.platforms.interface import DeviceCapability

GRANULE_BYTES = 1 << 16


class PretendCudaPlatform(NonNvmlCudaPlatform):
    capability = 90

    @classmethod
    def get_device_capability(cls, device_id=0):
        return DeviceCapability(*divmod(cls.capability, 10))

    @classmethod
    def get_device_name(cls, device_id=0):
        return "a pretend GPU"

    @classmethod
    def get_device_total_memory(cls, device_id=0):
        return 80 << 30

    @classmethod
    def device_count(cls):
        return 1

    @classmethod
    def num_compute_units(cls, device_id=0):
        return 132

    @classmethod
    def is_pin_memory_available(cls):
        return False


vllm.platforms.current_platform = PretendCudaPlatform()

from vllm.utils import flashinfer

flashinfer.has_nvidia_artifactory = lambda: True  # It would ask a server.

from vllm.config import set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.distributed.kv_transfer.kv_connector.utils import get_current_attn_backends
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers import rotary_embedding
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models import registry
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention import selector
from vllm.v1.attention.backends import b12x, hpc_attn
from vllm.v1.attention.backends.utils import get_supported_kv_cache_layouts, resolve_kv_cache_layout
from vllm.v1.core import kv_cache_planning as planning
from vllm.v1.worker import extensible_kv_cache, workspace
from vllm.v1.worker.gpu import attn_utils

CPU = torch.device("cpu")


class InHostMemory(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        return function(*args, **kwargs | ({"device": CPU} if "device" in kwargs else {}))


class HostReservation:
    """In place of vLLM's ExtensibleTensor. As there, each view of a segment has a storage of its own."""

    granularity = GRANULE_BYTES
    physical_bytes = 0

    def __init__(self, num_bytes, segment_capacities, **_):
        self.memory = torch.zeros(num_bytes, dtype=torch.uint8)
        self._starts = [0, *itertools.accumulate(segment_capacities)]

    def full_view(self):
        return self.memory

    def resize_segments_(self, sizes, zero_new):
        self._sizes = sizes

    def segment_view(self, index):
        return torch.from_numpy(self.memory.numpy()[self._starts[index] :][: self._sizes[index]])


def start():
    """Make this process the only rank."""
    group = SimpleNamespace(world_size=1, rank=0, rank_in_group=0, is_first_rank=True, is_last_rank=True)
    for name in ("_WORLD", "_TP", "_PP", "_DP", "_EP", "_DCP", "_PCP"):
        setattr(parallel_state, name, group)
    torch.cuda.Stream = torch.cuda.Event = mock.Mock
    torch.cuda.get_device_properties = lambda device=None: mock.Mock(multi_processor_count=132)
    torch.cuda.get_device_capability = lambda device=None: PretendCudaPlatform.get_device_capability()
    torch.accelerator.current_device_index = torch.cuda.current_device = lambda: 0
    b12x.get_b12x_paged_attention = mock.Mock
    for backend in (b12x.B12xPagedAttentionBackend, hpc_attn.HpcAttentionBackend):  # Their kernels plan on the device.
        backend.get_impl_cls = mock.MagicMock
    workspace._manager = mock.MagicMock(get_simultaneous=lambda *wanted: [None] * len(wanted))
    registry._run_in_subprocess = lambda inspect: inspect()
    extensible_kv_cache.ExtensibleTensor = HostReservation


def resolve(capability, num_blocks, **engine_args):
    """Follow vLLM's engine core and GPU worker, up to where they hand the cache to a connector.

    Returns the configuration, that of the cache, its tensors by layer, and all of its memory.
    """
    PretendCudaPlatform.capability = capability
    rotary_embedding._ROPE_DICT.clear()
    for name, module in list(sys.modules.items()):
        if name.startswith(("vllm.v1.attention", "vllm.utils.flashinfer")):
            for value in list(vars(module).values()):
                if isinstance(value, type(selector._cached_get_attn_backend)):
                    value.cache_clear()
    config = EngineArgs(
        skip_tokenizer_init=True, load_format="dummy", enforce_eager=True, **engine_args
    ).create_engine_config()
    with set_current_vllm_config(config), InHostMemory():
        with set_default_torch_dtype(config.model_config.dtype):
            initialize_model(config)
        vllm.platforms.current_platform.update_block_size_for_backend(config)
        return config, *_allocate(config, *_plan(config, num_blocks), num_blocks)


def _plan(config, num_blocks):
    layers = attn_utils.get_kv_cache_layer_configs(config)
    if size := planning.resolve_mamba_block_size(config, [layers]):
        config.cache_config.mamba_block_size = size
        layers = attn_utils.get_kv_cache_layer_configs(config)
    supported = [layout.name for layout in get_supported_kv_cache_layouts(get_current_attn_backends(config))]
    layout = resolve_kv_cache_layout(config, [supported], layers.values())
    groups = planning.get_global_kv_cache_groups(config, [layers])
    num_bytes = 2 * num_blocks * max(group.page_size_bytes for group in groups)
    (cache,) = planning.get_kv_cache_configs(config, [layers], [num_bytes], groups)
    return cache, layout


def _allocate(config, cache, layout, num_blocks):
    layers = config.compilation_config.static_forward_context
    is_extensible = config.cache_config.enable_extensible_kv_cache
    if is_extensible:
        cache = extensible_kv_cache.pad_kv_cache_segments(cache, layout, GRANULE_BYTES)
    groups, _, kernel_sizes = attn_utils.init_attn_backend(cache, config, CPU, no_attn_metadata_layer_names=layers)
    groups = [group for some in groups for group in some]
    if not is_extensible:
        tensors = attn_utils.init_kv_cache(layers, cache, CPU, kernel_sizes, config, attn_groups=groups)
        return cache, tensors, torch.empty(0, dtype=torch.uint8).set_(next(iter(tensors.values())).untyped_storage())
    growing = extensible_kv_cache.ExtensibleKVCache(cache, CPU, layout)
    growing.commit(num_blocks)
    cache.num_blocks = num_blocks
    tensors = growing.committed_views(cache, layout, kernel_sizes)
    return cache, attn_utils.bind_kv_caches(tensors, layers, cache, config, groups), growing.buffer.memory
