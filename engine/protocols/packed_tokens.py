"""A prompt's tokens as the list that vLLM needs, with the array that they came from. Packing them again is slow."""

from array import array
from collections.abc import Callable, Sequence
from typing import Any


class PackedTokens(list[int]):
    """Any change to the list drops the array."""

    def __init__(self, packed: "array[int]") -> None:
        """It takes `packed` over, whose type is "I"."""
        super().__init__(packed)
        self.packed: array[int] | None = packed


def pack(tokens: Sequence[int]) -> "array[int]":
    """Only to be read. Raises OverflowError."""
    return (isinstance(tokens, PackedTokens) and tokens.packed) or array("I", tokens)


def _dropping_array(change: Callable[..., Any]) -> Callable[..., Any]:
    def changed(self: PackedTokens, *arguments: Any, **options: Any) -> Any:
        self.packed = None
        return change(self, *arguments, **options)

    return changed


for _name in (
    *("__setitem__", "__delitem__", "__iadd__", "__imul__"),
    *("append", "extend", "insert", "pop", "remove", "clear", "sort", "reverse"),
):
    setattr(PackedTokens, _name, _dropping_array(getattr(list, _name)))
