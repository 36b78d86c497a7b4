"""One worker's cache tensors, as the pool sees them: what copies them, and what they cannot be used for."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group
from vllm.distributed.kv_transfer.kv_connector.utils import get_current_attn_backends
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.platforms import current_platform
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheGroup

from memplane.engine import speculation
from memplane.engine.connector.groups import EMPTY, CacheGroup, GroupKind, cut_groups, fit_chunks
from memplane.engine.connector.jobs import WorkerCache
from memplane.engine.connector.packing import Packing, find_packings
from memplane.engine.connector.rotary import find_rotary
from memplane.engine.reuse import BlockFormat
from memplane.kernels.block_codec import CodedBlockCopier
from memplane.kernels.block_copy import BlockCopier, block_copier, layout_copier
from memplane.kernels.slice_layout import SlicedGroup, SliceLayout
from memplane.kernels.staging import stacked
from memplane.kernels.token_copy import TokenCopier
from memplane.kvpool.config import Codec
from memplane.kvpool.tiers.slab import Buffer


def wanted_layout(config: VllmConfig) -> str | None:
    """With blocks outermost, all layers of a block move in one run.

    But vLLM cannot then divide a block for a kernel that takes smaller ones. It asks before the kernels are known here,
    so layers go outermost wherever something other than the kernels has set the blocks' size. Slots are the same.
    """
    model = config.model_config
    cache = config.cache_config
    if model.is_hybrid or model.get_sliding_window():
        return None
    may_be_divided = cache.user_specified_block_size or cache.kv_cache_dtype_skip_layers
    return "LBHNC" if may_be_divided and not current_platform.is_cpu() else "BLHNC"


class PagedCache:
    def __init__(
        self, config: VllmConfig, cache: KVCacheConfig, tensors: dict[str, torch.Tensor], codec: Codec
    ) -> None:
        """Every pipeline stage must make one at the same time. Raises ValueError with why the pool cannot carry it."""
        self._config = config
        self._cache = cache
        self._groups = cut_groups(cache)
        self._packings = find_packings(config, cache)
        # Layers that share another's KV are the same tensor.
        self._layers = [
            list({tensors[name].data_ptr(): tensors[name] for name in group.layer_names}.values())
            for group in cache.kv_cache_groups
        ]
        layers = [layer for some in self._layers for layer in some]
        is_split = any(len(layer) != cache.num_blocks for layer in layers)
        why_mixed = self._why_mixed() or ("its attention backend divides the blocks" if is_split else None)
        # A cache that vLLM has quantised itself is stored as it is.
        is_wide = all(layer.is_floating_point() and layer.element_size() > 1 for layer in layers)
        why_uneven = why_mixed or _why_uneven(layers)
        packer = next((name for name, packing in self._packings.items() if packing != Packing.ROWS), None)
        why_packed = packer and f"its attention backend, {packer}, does not keep each head's key beside its value"
        why_not_coded = (why_uneven or why_packed) if codec != "exact" else None
        codec = codec if is_wide and not why_not_coded else "exact"
        make_copier: Callable[[Sequence[torch.Tensor]], BlockCopier] = (
            block_copier if codec == "exact" else partial(CodedBlockCopier, codec=codec)
        )
        self._slice_bytes = [0]
        try:
            if why_mixed:
                layout = SliceLayout([self._sliced(index) for index in range(len(self._groups))])
                self.copier = layout_copier(layout)
                self._slice_bytes = layout.slice_bytes
            else:
                self.copier = make_copier(layers)
                self._slice_bytes = [self.copier.block_bytes]
        finally:
            most_bytes = _most_of_stages(max(self._slice_bytes))
        self.device = layers[0].device
        self.geometry = fit_chunks(self._groups, most_bytes)
        self.description = WorkerCache(
            self.geometry,
            self.copier.block_bytes,
            self._describe_layout(layers, codec),
            is_lossy=codec != "exact",
            on_cpu=self.device.type == "cpu",
            why_not_spliced=why_mixed or self._why_not_one_run() or why_uneven,
            why_not_coded=why_not_coded,
        )
        self.tokens: TokenCopier | None = None
        if not self.description.why_not_spliced:
            dtype = str(layers[0].dtype).removeprefix("torch.")
            shape = [len(layers), *layers[0].shape[1:]]
            self.description.block = BlockFormat(dtype=dtype, codec=codec, shape=shape, num_bytes=most_bytes)
            self.description.why_not_spliced = why_packed
        if not self.description.why_not_spliced:
            try:
                self.tokens = TokenCopier(layers, find_rotary(config, layers[0]), make_copier)
            except ValueError as error:
                self.description.why_not_spliced = str(error)

    def store(self, slab: Buffer, offsets: Sequence[int], slices: Sequence[int], after: object) -> None:
        """What a slice leaves of its room is zeroed. Or a chunk that lay there before would outlast its erasure."""
        if not self.geometry.is_plain:
            for offset, number in zip(offsets, slices, strict=True):
                num_bytes = 0 if number == EMPTY else self._slice_bytes[number % len(self._groups)]
                slab[offset + num_bytes : offset + self.copier.block_bytes] = 0
            offsets = [offset for offset, number in zip(offsets, slices, strict=True) if number != EMPTY]
            slices = [number for number in slices if number != EMPTY]
        self.copier.store(slab, offsets, slices, after)

    def copy_state(self, group: int, source_block: int, target_block: int) -> None:
        """What is no part of the state may be another request's, so it is zeroed.

        That is each page's padding, and the places that a convolution's state has for the inputs of drafts.
        """
        cache_group = self._cache.kv_cache_groups[group]
        num_drafts = self._config.num_speculative_tokens
        for layer in self._layers[group]:
            _pages(layer, cache_group)[target_block, layer[0].numel() :] = 0
            layer[target_block] = layer[source_block]
        for name in cache_group.layer_names if num_drafts else ():
            inputs = self._config.compilation_config.static_forward_context[name].kv_cache[0][target_block]
            if inputs.ndim == 2:  # Plain linear attention has no convolution.
                (inputs.mT if is_conv_state_dim_first() else inputs)[-num_drafts:] = 0

    def clear(self, group: int, block_id: int) -> None:
        for layer in self._layers[group]:
            layer.unflatten(0, (self._cache.num_blocks, -1))[block_id].view(torch.uint8).zero_()

    def _why_mixed(self) -> str | None:
        if any(group.kind == GroupKind.STATE for group in self._groups):
            return "it has recurrent layers"
        return "its layers keep KV of several kinds" if len(self._groups) > 1 else None

    def _why_not_one_run(self) -> str | None:
        """Why a chunk is not just the KV of its own tokens, through all of the model's layers."""
        if self.geometry.has_checkpoints:
            return "its layers keep only a window of the prompt"
        if speculation.has_draft_layers(self._config.speculative_config):
            return "its draft's KV depends on the tokens that follow"
        return "its layers are split between pipeline stages" if get_pp_group().world_size > 1 else None

    def _describe_layout(self, layers: Sequence[torch.Tensor], codec: Codec) -> object:
        backends = sorted(backend.get_name() for backend in get_current_attn_backends(self._config))
        shapes = [[str(layer.dtype), *layer.shape[1:], *layer.stride()[1:]] for layer in layers]
        layout: dict[str, object] = {"backends": backends, "layers": shapes, "codec": codec}
        if len(self._groups) > 1:
            layout["groups"] = [_describe_group(group) for group in self._cache.kv_cache_groups]
        return layout

    def _sliced(self, index: int) -> SlicedGroup:
        group = self._groups[index]
        layers = self._layers[index]
        if group.kind == GroupKind.STATE:
            pages = [_pages(layer, self._cache.kv_cache_groups[index]) for layer in layers]
            return SlicedGroup([each.chunk(group.num_slices, 1)[0] for each in pages], group.num_slices)
        if group.num_slices == 1:
            blocks = [layer.unflatten(0, (self._cache.num_blocks, -1)) for layer in layers]
            return SlicedGroup([kernel_block for each in blocks for kernel_block in each.unbind(1)], 1)
        for name, packing in self._packings.items():
            if packing == Packing.OPAQUE:
                raise ValueError(
                    f"a hit beside recurrent layers may end inside a block, and {name} cannot cut one by tokens"
                )
        return slice_by_tokens(layers, group, self._cache.num_blocks)


def slice_by_tokens(layers: Sequence[torch.Tensor], group: CacheGroup, num_blocks: int) -> SlicedGroup:
    """Each layer is [kernel blocks, heads, tokens, channels]. A block is one or more kernel blocks."""
    views = []
    kernel_tokens = group.block_tokens
    for layer in layers:
        kernel_tokens = layer.shape[2]
        if len(layer) * kernel_tokens != num_blocks * group.block_tokens or kernel_tokens % group.slice_tokens:
            raise ValueError("its attention layers do not keep one row for each token")
        heads = layer.split(1, dim=1) if layer.stride(1) > layer.stride(2) else [layer]
        views += [head[:, :, : group.slice_tokens] for head in heads]
    return SlicedGroup(views, kernel_tokens // group.slice_tokens)


def _why_uneven(layers: Sequence[torch.Tensor]) -> str | None:
    try:
        stacked(layers)
    except ValueError as error:
        return str(error)
    return None


def _pages(layer: torch.Tensor, group: KVCacheGroup) -> torch.Tensor:
    """The bytes of a recurrent layer's blocks, with their padding."""
    return layer.as_strided((len(layer), group.distinct_specs[0].page_size_bytes), (layer.stride(0), 1))


def _describe_group(group: KVCacheGroup) -> object:
    """A state's tensor is mere bytes, so its spec must say what they are."""
    return [
        [name, repr(getattr(spec, "shapes", "")), repr(getattr(spec, "dtypes", ""))]
        for name, spec in group.kv_cache_specs.items()
    ]


def _most_of_stages(number: int) -> int:
    stages = get_pp_group()
    numbers = [number] * stages.world_size
    if stages.world_size > 1:
        torch.distributed.all_gather_object(numbers, number, stages.cpu_group)
    return max(numbers)
