"""What copiers share that pass blocks through a staging area on the cache's own device."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

import torch

from memplane.kernels.block_copy import on_this_thread


class Side:
    """Where one direction's work runs, one call at a time: a side stream, or on a CPU the calling thread."""

    def __init__(self, device: torch.device) -> None:
        self._lock = threading.Lock()
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    @contextmanager
    def running(self, after: object | None) -> Iterator[None]:
        place: AbstractContextManager[object] = self._on_stream(after) if self._stream else on_this_thread()
        with self._lock, torch.inference_mode(), place:
            yield

    @contextmanager
    def _on_stream(self, after: object | None) -> Iterator[None]:
        assert self._stream
        torch.cuda.set_device(self._stream.device)
        if isinstance(after, torch.cuda.Event):
            self._stream.wait_event(after)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            self._stream.synchronize()


def stacked(layers: Sequence[torch.Tensor]) -> torch.Tensor:
    """All layers as one view: [blocks, layers, heads, tokens, channels]."""
    first = layers[0]
    step = layers[1].storage_offset() - first.storage_offset() if len(layers) > 1 else 0
    is_regular = step >= 0 and all(
        (layer.shape, layer.stride(), layer.dtype) == (first.shape, first.stride(), first.dtype)
        and layer.untyped_storage().data_ptr() == first.untyped_storage().data_ptr()
        and layer.storage_offset() == first.storage_offset() + index * step
        for index, layer in enumerate(layers)
    )
    if not is_regular or first.ndim != 4 or first.shape[3] % 2 or first.stride(3) != 1:
        raise ValueError("its layers are not of one shape in one allocation, as pool.codec and splices need")
    return first.as_strided((len(first), len(layers), *first.shape[1:]), (first.stride(0), step, *first.stride()[1:]))
