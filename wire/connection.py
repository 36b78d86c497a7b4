"""One connection on an event loop. Either end may call the exposed methods of the other's service."""

import asyncio
import contextvars
import hmac
import itertools
import logging
import secrets
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Concatenate, ParamSpec, TypeVar, overload

import msgspec

from memplane.wire import frames
from memplane.wire.errors import ApiError
from memplane.wire.frames import NONCE_BYTES, PROOF_BYTES, FrameTooLarge, prove
from memplane.wire.keepalive import close_if_peer_vanishes
from memplane.wire.methods import NO_REPLY, Call, Failure, Method, Reply, decode_message, encode, method_of, methods_of

logger = logging.getLogger(__name__)
P = ParamSpec("P")
T = TypeVar("T")
MAX_UNSENT_BYTES = 256 << 20  # A peer that falls this far behind is dropped.
MAX_RUNNING_CALLS = 4096
MAX_THREADS = 256  # They start as they are needed. Most only wait, and none may wait behind another.
_FAILED = ApiError(500, "The server failed. Retry; its log has the cause.")
_threads = ThreadPoolExecutor(MAX_THREADS, "memplane-call")


class Connection(asyncio.Protocol):
    """A call raises ConnectionError if the peer is gone, and ApiError if the method did. It has no deadline."""

    def __init__(self, secret: bytes, name: str, accept: Callable[["Connection"], object], *, is_server: bool) -> None:
        """`accept` gives this end's service, once the peer has proved that it knows the secret."""
        loop = asyncio.get_running_loop()
        self.is_open = False
        self.opened: asyncio.Future[bool] = loop.create_future()
        """Whether the handshake succeeded."""
        self.closed: asyncio.Future[None] = loop.create_future()
        self._secret = secret
        self._name = name
        self._accept = accept
        self._is_server = is_server
        self._nonce = secrets.token_bytes(NONCE_BYTES)
        self._greeting = b""
        self._reader = frames.FrameReader()
        self._numbers = itertools.count(NO_REPLY + 1)
        self._awaited: dict[int, asyncio.Future[Reply | Failure | None]] = {}
        self._running: set[asyncio.Task[None]] = set()

    @overload
    async def call(
        self, method: Callable[Concatenate[Any, P], Awaitable[T]], *args: P.args, **kwargs: P.kwargs
    ) -> T: ...
    @overload
    async def call(self, method: Callable[Concatenate[Any, P], T], *args: P.args, **kwargs: P.kwargs) -> T: ...
    async def call(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """`method` is taken from the service's class. Give its arguments by position."""
        assert not kwargs
        declared = method_of(method)
        number = next(self._numbers)
        self._send_call(declared, number, args)
        self._awaited[number] = asyncio.get_running_loop().create_future()
        try:
            reply = await self._awaited[number]
        finally:
            del self._awaited[number]
        if reply is None:
            raise ConnectionError("the connection was lost")
        if isinstance(reply, Failure):
            raise reply.error
        return declared.decode_result(reply.result)

    def notify(self, method: Callable[Concatenate[Any, P], object], *args: P.args, **kwargs: P.kwargs) -> None:
        """A call with no reply. If the peer is gone, it is dropped."""
        assert not kwargs
        if self.is_open:
            self._send_call(method_of(method), NO_REPLY, args)

    def close(self) -> None:
        """What has not been sent is lost."""
        self.is_open = False
        self._transport.abort()

    def connection_made(self, transport: Any) -> None:
        self._transport: asyncio.Transport = transport
        close_if_peer_vanishes(transport)
        self._handshake_timer = asyncio.get_running_loop().call_later(frames.HANDSHAKE_S, self.close)
        if self._is_server:
            transport.write(self._nonce)

    def data_received(self, data: bytes) -> None:
        try:
            if not self.opened.done():
                data = self._shake_hands(data)
            for frame in self._reader.feed(data):
                if self.is_open:
                    self._receive(decode_message(frame))
        except (ConnectionError, msgspec.DecodeError, RecursionError) as error:
            logger.warning("A connection was dropped: %s.", error)
            self.close()

    def connection_lost(self, error: Exception | None) -> None:
        self.is_open = False
        self._handshake_timer.cancel()
        for task in self._running:
            task.cancel()
        for future in self._awaited.values():
            if not future.done():
                future.set_result(None)
        if not self.closed.done():
            self.closed.set_result(None)
        if not self.opened.done():
            self.opened.set_result(False)

    def _shake_hands(self, data: bytes) -> bytes:
        """Returns the bytes that follow the handshake."""
        had_nonce = len(self._greeting) >= NONCE_BYTES
        self._greeting += data
        nonce = self._greeting[:NONCE_BYTES]
        proof = self._greeting[NONCE_BYTES : NONCE_BYTES + PROOF_BYTES]
        if not self._is_server and not had_nonce and len(nonce) == NONCE_BYTES:
            self._transport.write(self._nonce + prove(self._secret, self._name, "client", nonce))
        if len(proof) < PROOF_BYTES:
            return b""
        expected = prove(self._secret, self._name, "client" if self._is_server else "server", self._nonce)
        if not hmac.compare_digest(proof, expected):
            raise ConnectionError("its peer does not know the cluster's secret")
        if self._is_server:
            self._transport.write(prove(self._secret, self._name, "server", nonce))
        self._handshake_timer.cancel()
        self.is_open = True
        self._service: Any = self._accept(self)
        service_type: type = type(self._service)
        self._methods = methods_of(service_type)
        self.opened.set_result(True)
        return self._greeting[NONCE_BYTES + PROOF_BYTES :]

    def _receive(self, message: Call | Reply | Failure) -> None:
        if not isinstance(message, Call):
            future = self._awaited.get(message.number)
            if future and not future.done():
                future.set_result(message)
            return
        method = self._methods.get(message.method)
        if method is None:
            raise ConnectionError("its peer called a method that is not exposed")
        function = getattr(self._service, method.name)
        runs_at_once = not method.is_async and not method.blocks
        try:
            arguments = method.decode_arguments(message.arguments)
            if not runs_at_once and len(self._running) >= MAX_RUNNING_CALLS:
                raise ApiError(429, "Too many calls are under way. Retry.", None, 1)
        except Exception as error:  # noqa: BLE001
            self._fail(message.number, error)
            if message.number == NO_REPLY:  # Only so can its sender learn that it was lost.
                raise ConnectionError("a notification could not be taken") from None
            return
        if runs_at_once:
            try:
                self._reply(message.number, function(*arguments))
            except Exception as error:  # noqa: BLE001 - It costs this call, and not the connection.
                self._fail(message.number, error)
        else:
            work = self._run(message.number, method, function, arguments)
            task = asyncio.create_task(work, context=contextvars.Context())
            self._running.add(task)
            task.add_done_callback(self._running.discard)

    async def _run(self, number: int, method: Method, function: Callable[..., Any], arguments: tuple[Any]) -> None:
        try:
            if method.blocks:
                result = await asyncio.get_running_loop().run_in_executor(_threads, function, *arguments)
            else:
                result = await function(*arguments)
            self._reply(number, result)
        except Exception as error:  # noqa: BLE001
            self._fail(number, error)

    def _reply(self, number: int, result: object) -> None:
        if number != NO_REPLY:
            self._write(encode(Reply(number, msgspec.Raw(encode(result)))))

    def _fail(self, number: int, error: Exception) -> None:
        if not isinstance(error, ApiError):
            logger.error("A call failed.", exc_info=error)
            error = _FAILED
        if number != NO_REPLY:
            self._write(encode(Failure(number, error)))

    def _send_call(self, method: Method, number: int, arguments: tuple[object, ...]) -> None:
        self._write(method.encode_call(number, arguments))
        if not self.is_open and number != NO_REPLY:
            raise ConnectionError("the connection was lost")

    def _write(self, payload: bytes) -> None:
        frame = pack_or_refuse(payload)
        if not self.is_open:
            return
        if self._transport.is_closing():
            self.close()
        elif self._transport.get_write_buffer_size() > MAX_UNSENT_BYTES:
            logger.warning("A connection was dropped: its peer has stopped reading.")
            self.close()
        else:
            self._transport.write(frame)


def pack_or_refuse(payload: bytes) -> bytes:
    """A message that is too large costs its own call, and not the connection."""
    try:
        return frames.pack(payload)
    except FrameTooLarge as error:
        raise ApiError(413, f"Inside the cluster, {error}. Ask for less.") from None
