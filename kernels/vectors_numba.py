"""Vectors of float32, of any width, for Numba. LLVM spreads each over the registers that the CPU has.

Numba's own vectoriser gives up on reductions and on number formats that NumPy lacks. In arithmetic, a number or a
vector of width 1 stands for a whole vector of it. Widths and dtypes must be constants where they are used.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

# mypy: disable-error-code="no-untyped-def"

_FLOAT = ir.FloatType()
_HALF = ir.HalfType()
_I8, _I16, _I32 = map(ir.IntType, (8, 16, 32))
_STORED_AS = {"float32": _FLOAT, "float16": _HALF, "bfloat16": _I16, "int8": _I8, "float8_e4m3fn": _I8}
_NO_FRACTION = 1.5 * 2**23  # Adding this rounds to even, and leaves the integer in the low bits.
_EXP2_SERIES = 1.5403530e-4, 1.3333558e-3, 9.6181291e-3, 5.5504109e-2, 0.24022651, 0.69314718, 1.0
_operation = intrinsic(prefer_literal=True)


def dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


class Vector(types.Type):
    def __init__(self, width: int) -> None:
        self.width = width
        super().__init__(f"Vector({width})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(_FLOAT, vector.width))


class _Lanes:
    """Writes LLVM's instructions for vectors of one width."""

    def __init__(self, builder: ir.IRBuilder, width: int) -> None:
        self.ir = builder
        self.width = width

    def of(self, kind: ir.Type) -> ir.VectorType:
        return ir.VectorType(kind, self.width)

    def constant(self, value: float) -> ir.Constant:
        return self.of(_FLOAT if isinstance(value, float) else _I32)([value] * self.width)

    def shuffle(self, vector: ir.Value, places: list[int]) -> ir.Value:
        return self.ir.shuffle_vector(vector, vector, ir.VectorType(_I32, len(places))(places))

    def call(self, name: str, *vectors: ir.Value) -> ir.Value:
        kind = ir.FunctionType(self.of(_FLOAT), [vector.type for vector in vectors])
        function = cgutils.get_or_insert_function(self.ir.module, kind, f"llvm.{name}.v{self.width}f32")
        return self.ir.call(function, vectors)

    def maximum(self, a: ir.Value, b: ir.Value) -> ir.Value:
        return self.ir.select(self.ir.fcmp_ordered(">", a, b), a, b)

    def bits(self, vector: ir.Value) -> ir.Value:
        return self.ir.bitcast(vector, self.of(_I32))

    def floats(self, bits: ir.Value) -> ir.Value:
        return self.ir.bitcast(bits, self.of(_FLOAT))

    def rounded(self, vector: ir.Value) -> ir.Value:
        """As integers, good in their low 22 bits."""
        return self.bits(self.ir.fadd(vector, self.constant(_NO_FRACTION)))

    def without_low_bits(self, vector: ir.Value, count: int) -> ir.Value:
        """Its bits, shifted down and rounded to even."""
        b = self.ir
        bits = self.bits(vector)
        shift = self.constant(count)
        half = b.add(b.and_(b.lshr(bits, shift), self.constant(1)), self.constant((1 << count - 1) - 1))
        return b.lshr(b.add(bits, half), shift)

    def widen(self, stored: ir.Value, dtype: str) -> ir.Value:
        b = self.ir
        if dtype == "bfloat16":
            return self.floats(b.shl(b.zext(stored, self.of(_I32)), self.constant(16)))
        if dtype == "int8":
            return b.sitofp(stored, self.of(_FLOAT))
        if dtype == "float8_e4m3fn":  # Shifted into a float16, it reads as a 256th of itself.
            bits = b.and_(b.shl(b.sext(stored, self.of(_I32)), self.constant(7)), self.constant(0xBF80))
            half = b.bitcast(b.trunc(bits, self.of(_I16)), self.of(_HALF))
            return b.fmul(b.fpext(half, self.of(_FLOAT)), self.constant(256.0))
        return b.fpext(stored, self.of(_FLOAT))

    def narrow(self, vector: ir.Value, dtype: str) -> ir.Value:
        b = self.ir
        if dtype == "bfloat16":
            return b.trunc(self.without_low_bits(vector, 16), self.of(_I16))
        if dtype == "int8":
            return b.trunc(self.rounded(vector), self.of(_I8))
        if dtype == "float8_e4m3fn":
            size = self.call("fabs", vector)
            normal = b.sub(self.without_low_bits(size, 20), self.constant(120 << 3))
            subnormal = self.rounded(b.fmul(size, self.constant(2.0**9)))
            code = b.select(b.fcmp_ordered("<", size, self.constant(2.0**-6)), subnormal, normal)
            sign = b.and_(b.lshr(self.bits(vector), self.constant(24)), self.constant(128))
            return b.trunc(b.or_(code, sign), self.of(_I8))
        return b.fptrunc(vector, self.of(_STORED_AS[dtype]))

    def pointer(self, address: ir.Value, dtype: str) -> ir.Value:
        return self.ir.inttoptr(address, self.of(_STORED_AS[dtype]).as_pointer())


@_operation
def load(_, address, dtype, width):
    def write(context, builder, signature, values):
        lanes = _Lanes(builder, width.literal_value)
        stored = builder.load(lanes.pointer(values[0], dtype.literal_value), align=1)
        return lanes.widen(stored, dtype.literal_value)

    return Vector(width.literal_value)(types.int64, dtype, width), write


@_operation
def store(_, address, dtype, vector):
    """It rounds to even. An 8-bit format must be able to hold the result."""

    def write(context, builder, signature, values):
        lanes = _Lanes(builder, vector.width)
        stored = lanes.narrow(values[2], dtype.literal_value)
        builder.store(stored, lanes.pointer(values[0], dtype.literal_value), align=1)

    return types.void(types.int64, dtype, vector), write


@_operation
def stream(_, address, dtype, vector):
    """As `store`, of whole aligned cache lines, without reading them first. Other threads see them after a launch."""

    def write(context, builder, signature, values):
        lanes = _Lanes(builder, vector.width)
        stored = lanes.narrow(values[2], dtype.literal_value)
        written = builder.store(stored, lanes.pointer(values[0], dtype.literal_value), align=64)
        written.set_metadata("nontemporal", builder.module.add_metadata([_I32(1)]))

    return types.void(types.int64, dtype, vector), write


@_operation
def filled(_, number, width):
    def write(context, builder, signature, values):
        one = builder.insert_element(ir.VectorType(_FLOAT, 1)(None), values[0], _I32(0))
        return _Lanes(builder, 1).shuffle(one, [0] * width.literal_value)

    return Vector(width.literal_value)(types.float32, width), write


@_operation
def partners(_, vector, is_interleaved):
    """Each pair swapped. A pair is two neighbours, or one element from each half."""
    width = vector.width
    places = [i ^ 1 if is_interleaved.literal_value else (i + width // 2) % width for i in range(width)]
    return vector(vector, is_interleaved), lambda _, builder, __, values: _Lanes(builder, width).shuffle(
        values[0], places
    )


def _elementwise(operands: tuple[types.Type, ...], write_lanes: Callable[..., ir.Value]) -> tuple[Any, Any]:
    given = [each if isinstance(each, Vector) else types.float32 for each in operands]
    width = max(each.width for each in operands if isinstance(each, Vector))

    def write(context, builder, signature, values):
        lanes = _Lanes(builder, width)
        one = ir.VectorType(_FLOAT, 1)(None)
        vectors = [builder.insert_element(one, each, _I32(0)) if each.type == _FLOAT else each for each in values]
        return write_lanes(lanes, *(v if v.type.count == width else lanes.shuffle(v, [0] * width) for v in vectors))

    return Vector(width)(*given), write


def _define(symbol: Callable[[Any, Any], Any], instruction: str) -> None:
    @intrinsic
    def apply(_, a, b):
        return _elementwise((a, b), lambda lanes, x, y: getattr(lanes.ir, instruction)(x, y, flags=["contract"]))

    @overload(symbol)
    def on_vectors(a, b):
        return (lambda a, b: apply(a, b)) if isinstance(a, Vector) or isinstance(b, Vector) else None


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
_define(operator.truediv, "fdiv")


@intrinsic
def maximum(_, a, b):
    return _elementwise((a, b), _Lanes.maximum)


@intrinsic
def absolute(_, vector):
    return _elementwise((vector,), lambda lanes, x: lanes.call("fabs", x))


@intrinsic
def up_to_bfloat16(_, vector):
    """Of positive numbers."""

    def write(lanes, x):
        return lanes.floats(lanes.ir.and_(lanes.ir.add(lanes.bits(x), lanes.constant(0xFFFF)), lanes.constant(-65536)))

    return _elementwise((vector,), write)


@intrinsic
def exp2(_, vector):
    """Of numbers up to 0. Far below, it gives 0, and never a subnormal number, which would be slow to multiply."""

    def write(lanes, x):
        b = lanes.ir
        least = lanes.constant(-80.0)
        whole = lanes.rounded(x)
        fraction = b.fsub(x, b.fsub(lanes.floats(whole), lanes.constant(_NO_FRACTION)))
        power = lanes.constant(1.5252734e-5)
        for coefficient in _EXP2_SERIES:
            power = lanes.call("fmuladd", power, fraction, lanes.constant(coefficient))
        scale = lanes.floats(b.shl(b.add(whole, lanes.constant(127)), lanes.constant(23)))
        return b.select(b.fcmp_ordered("<", x, least), lanes.constant(0.0), b.fmul(power, scale))

    return _elementwise((vector,), write)


def _reduction(vector: Vector, combine: Callable[[_Lanes, ir.Value, ir.Value], ir.Value]) -> tuple[Any, Any]:
    """By halves, and so in the same order on every CPU."""

    def write(context, builder, signature, values):
        (rest,) = values
        odd_ones = []
        while (count := rest.type.count) > 1:
            half = count // 2
            lanes = _Lanes(builder, half)
            odd_ones += [lanes.shuffle(rest, [count - 1])] if count % 2 else []
            rest = combine(lanes, *(lanes.shuffle(rest, list(range(first, first + half))) for first in (0, half)))
        for each in odd_ones:
            rest = combine(_Lanes(builder, 1), rest, each)
        return rest

    return Vector(1)(vector), write


@intrinsic
def total(_, vector):
    return _reduction(vector, lambda lanes, a, b: lanes.ir.fadd(a, b, flags=["contract"]))


@intrinsic
def largest(_, vector):
    return _reduction(vector, _Lanes.maximum)
