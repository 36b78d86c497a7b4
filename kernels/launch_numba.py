"""Runs a Numba kernel on torch's own threads, without the GIL. A second team of threads would fight them for cores.

A kernel is called once for each item of a job, by whichever thread is free. Its arguments are integers: raw addresses,
and strides in bytes. Nothing checks them.
"""

import ctypes
import hashlib
from array import array
from pathlib import Path
from typing import Any

import numba
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

# mypy: disable-error-code="no-untyped-def"

_JOB = types.CPointer(types.int64)
_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*_numba.py")))
_LINE_BYTES = 64
_I32 = ir.IntType(32)
_I64 = ir.IntType(64)
_on_threads = ctypes.CDLL(torch._C.__file__).GOMP_parallel
_on_threads.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
_on_threads.restype = None


def kernel(function: Any) -> Any:
    """Compile a function of a job and an item, for the constants that it closes over. The result is kept on disk.

    Each variant gets a name of its own. Under one name, Numba's cache confuses those that two processes write at once,
    and misses a change to any other file.
    """
    constants = repr([cell.cell_contents for cell in function.__closure__])
    function.__qualname__ += "_" + hashlib.sha256(_SOURCES + constants.encode()).hexdigest()[:16]
    return numba.cfunc(types.void(_JOB, types.int64), cache=True, error_model="numpy")(function)


def launch(compiled: Any, num_items: int, *integers: int, is_small: bool = False) -> None:
    """A small job stays on this thread, since waking the others would take longer."""
    job = array("q", (0, num_items, compiled.address, *integers))
    _on_threads(_take_items.address, job.buffer_info()[0], is_small, 0)


def place(tensor: torch.Tensor) -> tuple[int, ...]:
    """Its address, and the strides of all its axes but the last, which must be dense."""
    *strides, last = tensor.stride()
    if last != 1 and tensor.shape[-1] > 1:
        raise ValueError(f"A CPU kernel needs dense rows, and got the strides {tensor.stride()}.")
    size = tensor.element_size()
    return tensor.data_ptr(), *(stride * size for stride in strides)


@intrinsic
def _run_next_item(_, header):
    """False when none is left. Taking an item also makes the last one's streamed stores visible."""

    def write(context, builder, signature, values):
        num_items, address, job = (builder.gep(values[0], [_I64(index)]) for index in (1, 2, 3))
        builder.fence("seq_cst")
        item = builder.atomic_rmw("add", values[0], _I64(1), "monotonic")
        is_left = builder.icmp_signed("<", item, builder.load(num_items))
        with builder.if_then(is_left):
            kind = ir.FunctionType(ir.VoidType(), [job.type, _I64]).as_pointer()
            builder.call(builder.inttoptr(builder.load(address), kind), [job, item])
        return is_left

    return types.boolean(header), write


@numba.cfunc(types.void(_JOB), cache=True)
def _take_items(header):
    while _run_next_item(header):
        pass


@intrinsic(prefer_literal=True)
def arguments(_, job, first, end):
    def write(context, builder, signature, values):
        places = range(first.literal_value, end.literal_value)
        return cgutils.pack_array(builder, [builder.load(builder.gep(values[0], [_I64(each)])) for each in places])

    return types.UniTuple(types.int64, end.literal_value - first.literal_value)(job, first, end), write


@intrinsic(prefer_literal=True)
def integer(_, address, index, bits):
    """From an array of signed integers with that many bits."""

    def write(context, builder, signature, values):
        start = builder.inttoptr(values[0], ir.IntType(bits.literal_value).as_pointer())
        return builder.sext(builder.load(builder.gep(start, [values[1]])), _I64)

    return types.int64(types.int64, types.int64, bits), write


@intrinsic
def set_integer(_, address, index, value):
    """In an array of 64-bit integers."""

    def write(context, builder, signature, values):
        builder.store(values[2], builder.gep(builder.inttoptr(values[0], _I64.as_pointer()), [values[1]]))

    return types.void(types.int64, types.int64, types.int64), write


@intrinsic(prefer_literal=True)
def prefetch(_, address, num_bytes):
    """It never faults."""

    def write(context, builder, signature, values):
        byte = ir.IntType(8).as_pointer()
        kind = ir.FunctionType(ir.VoidType(), [byte, _I32, _I32, _I32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        for offset in range(0, num_bytes.literal_value, _LINE_BYTES):
            line = builder.inttoptr(builder.add(values[0], _I64(offset)), byte)
            builder.call(function, [line, _I32(0), _I32(3), _I32(1)])

    return types.void(types.int64, num_bytes), write


@intrinsic(prefer_literal=True)
def scratch(_, num_bytes):
    """The address of that much of this thread's stack."""

    def write(context, builder, signature, values):
        room = cgutils.alloca_once(builder, ir.IntType(8), num_bytes.literal_value)
        room.align = _LINE_BYTES
        return builder.ptrtoint(room, _I64)

    return types.int64(num_bytes), write
