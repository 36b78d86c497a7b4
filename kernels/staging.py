"""What copiers share that pass blocks through a staging area on the cache's own device."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

import torch

from memplane.kernels.block_copy import on_this_thread


class SideStream:
    """Where one direction's work runs, one call at a time: a side stream, or on a CPU the calling thread."""

    def __init__(self, device: torch.device) -> None:
        self._lock = threading.Lock()
        self._stream = None if device.type == "cpu" else torch.get_device_module(device).Stream(device)

    @contextmanager
    def running(self, after: object | None) -> Iterator[None]:
        place: AbstractContextManager[object] = self._on_stream(after) if self._stream else on_this_thread()
        with self._lock, torch.inference_mode(), place:
            yield

    @contextmanager
    def _on_stream(self, after: object | None) -> Iterator[None]:
        assert self._stream
        module = torch.get_device_module(self._stream.device)
        module.set_device(self._stream.device)
        if after is not None:
            self._stream.wait_event(after)
        try:
            with module.stream(self._stream):
                yield
        finally:
            self._stream.synchronize()


def fence(device: torch.device) -> object | None:
    """Mark the work that the calling thread has queued on the device so far."""
    return None if device.type == "cpu" else torch.get_device_module(device).current_stream(device).record_event()


def stacked(layers: Sequence[torch.Tensor]) -> torch.Tensor:
    """All layers as one view: [blocks, layers, heads, tokens, channels]. The caller must keep the layers alive.

    It is made from their addresses. On a GPU, vLLM gives each layer a storage of its own inside one range of addresses,
    with no memory between them.
    """
    first = layers[0]
    last = layers[-1]
    step = layers[1].data_ptr() - first.data_ptr() if len(layers) > 1 else 0
    is_regular = step >= 0 and all(
        (layer.shape, layer.stride(), layer.dtype) == (first.shape, first.stride(), first.dtype)
        and layer.data_ptr() == first.data_ptr() + index * step
        for index, layer in enumerate(layers)
    )
    if not is_regular or first.ndim != 4 or first.shape[3] % 2 or first.stride(3) != 1:
        raise ValueError("its layers are not of one shape and evenly spaced")
    num_bytes = last.untyped_storage().data_ptr() + last.untyped_storage().nbytes() - first.data_ptr()
    storage = torch._C._construct_storage_from_data_pointer(first.data_ptr(), first.device, num_bytes)
    strides = (first.stride(0), step // first.element_size(), *first.stride()[1:])
    return first.new_empty(0).set_(storage, 0, (len(first), len(layers), *first.shape[1:]), strides)
