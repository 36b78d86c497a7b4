"""Methods that another process may call. Their annotations are the only declaration of what crosses the socket.

Arguments and results travel as MessagePack, and are checked against those annotations. Nothing is ever unpickled.
"""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar, get_type_hints

import msgspec
from pydantic import BaseModel

from memplane.wire.errors import ApiError

Function = TypeVar("Function", bound=Callable[..., Any])
NO_REPLY = 0


class Call(msgspec.Struct, array_like=True, tag=0, gc=False):
    number: int
    """NO_REPLY for a notification."""
    method: str
    arguments: msgspec.Raw


class Reply(msgspec.Struct, array_like=True, tag=1, gc=False):
    number: int
    result: msgspec.Raw


class Failure(msgspec.Struct, array_like=True, tag=2, gc=False):
    number: int
    error: ApiError


def exposed(function: Function) -> Function:
    """A plain method runs on the server's event loop, in its caller's order. An `async` one runs as a task."""
    vars(function)["blocks"] = False
    return function


def exposed_blocking(function: Function) -> Function:
    """It runs on a thread."""
    vars(function)["blocks"] = True
    return function


class Method:
    def __init__(self, function: Callable[..., Any]) -> None:
        hints = get_type_hints(function)
        _, *parameters = inspect.signature(function).parameters.values()
        self.name = function.__name__
        self.blocks: bool = vars(function)["blocks"]
        self.is_async = inspect.iscoroutinefunction(function)
        self._defaults = tuple(parameter.default for parameter in parameters)
        argument_types: Any = tuple.__class_getitem__(tuple(hints[parameter.name] for parameter in parameters))
        self.decode_arguments = msgspec.msgpack.Decoder(argument_types, dec_hook=_from_plain).decode
        self.decode_result = msgspec.msgpack.Decoder(hints["return"], dec_hook=_from_plain).decode

    def encode_call(self, number: int, arguments: tuple[object, ...]) -> bytes:
        given = encode(arguments + self._defaults[len(arguments) :])
        return encode(Call(number, self.name, msgspec.Raw(given)))


@cache
def method_of(function: Callable[..., Any]) -> Method:
    return Method(function)


@cache
def methods_of(service: type) -> dict[str, Method]:
    functions = inspect.getmembers(service, inspect.isfunction)
    return {name: method_of(function) for name, function in functions if "blocks" in vars(function)}


def _to_plain(value: object) -> object:
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json")
    if isinstance(value, ApiError):
        return value.args
    raise TypeError(f"{type(value).__name__} cannot cross a socket")


def _from_plain(kind: type, value: Any) -> object:
    if kind is ApiError:
        return ApiError(*value)
    if issubclass(kind, BaseModel):
        return kind.model_validate(value)
    raise TypeError(f"{kind.__name__} cannot cross a socket")


encode = msgspec.msgpack.Encoder(enc_hook=_to_plain).encode
decode_message: Callable[[bytes], Call | Reply | Failure] = msgspec.msgpack.Decoder(
    Call | Reply | Failure, dec_hook=_from_plain
).decode
