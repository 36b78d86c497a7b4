"""The few calls of the CUDA driver that torch does not offer."""

import ctypes
from ctypes import byref, c_int, c_size_t, c_uint, c_uint64, c_void_p

import torch

from memplane.kernels.block_layout import Runs

_REGISTER_PORTABLE_AND_MAPPED = 0x1 | 0x2
_READ_IN_STREAM_ORDER = 0x1


def is_nvidia(device: torch.device) -> bool:
    """Torch's build for ROCm calls its devices "cuda" too."""
    return device.type == "cuda" and torch.version.hip is None


class CudaError(RuntimeError):
    pass


class _CopyAttributes(ctypes.Structure):  # CUmemcpyAttributes
    _fields_ = (("source_order", c_uint), ("location_hints", c_int * 4), ("flags", c_uint))


class CudaDriver:
    """One device. Unlike the runtime's calls, a refusal here leaves no error behind for torch's next launch to find."""

    def __init__(self, device_index: int) -> None:
        self._library = ctypes.CDLL("libcuda.so.1")
        device = c_int()
        self._context = c_void_p()
        self._call("cuDeviceGet", byref(device), c_int(device_index))
        self._call("cuDevicePrimaryCtxRetain", byref(self._context), device)

    def bind_thread(self) -> None:
        """Make the device current. Every other method needs that of its thread."""
        self._call("cuCtxSetCurrent", self._context)

    def register(self, address: int, size: int) -> int:
        """Pin host memory, and return the address at which kernels see it."""
        self._call("cuMemHostRegister_v2", c_void_p(address), c_size_t(size), c_uint(_REGISTER_PORTABLE_AND_MAPPED))
        mapped = c_uint64()
        self._call("cuMemHostGetDevicePointer_v2", byref(mapped), c_void_p(address), c_uint(0))
        return mapped.value

    def unregister(self, address: int) -> None:
        self._call("cuMemHostUnregister", c_void_p(address))

    def copy_each(self, runs: Runs, stream: int) -> None:
        """Queue one copy for each run. Host memory need not be pinned."""
        for source, target, size in zip(*(column.tolist() for column in runs), strict=True):
            self._call("cuMemcpyAsync", c_uint64(target), c_uint64(source), c_size_t(size), c_void_p(stream))

    def copy_batch(self, runs: Runs, stream: int) -> None:
        """Queue all runs in one call, on drivers from CUDA 12.8 on; on older ones, one by one."""
        if not hasattr(self._library, "cuMemcpyBatchAsync"):
            self.copy_each(runs, stream)
            return
        attributes = _CopyAttributes(_READ_IN_STREAM_ORDER)
        first_run = c_size_t(0)
        failed_run = c_size_t()
        self._call(
            "cuMemcpyBatchAsync",  # The symbol without a suffix keeps the signature of 12.8.
            runs.targets.tobytes(),
            runs.sources.tobytes(),
            runs.sizes.tobytes(),
            c_size_t(len(runs.sizes)),
            byref(attributes),
            byref(first_run),
            c_size_t(1),
            byref(failed_run),
            c_void_p(stream),
        )

    def _call(self, name: str, *arguments: object) -> None:
        if code := getattr(self._library, name)(*arguments):
            reason = ctypes.c_char_p()
            self._library.cuGetErrorString(c_int(code), byref(reason))
            raise CudaError(f"{name} failed with error {code}: {(reason.value or b'unknown').decode()}")
