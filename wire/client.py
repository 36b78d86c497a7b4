"""Connects to a server: from an event loop, or from threads that may block."""

import asyncio
import hmac
import secrets
import select
import socket
import threading
import weakref
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Concatenate, ParamSpec, TypeVar, overload

import msgspec

from memplane.wire import frames
from memplane.wire.connection import Connection, pack_or_refuse
from memplane.wire.frames import NONCE_BYTES, PROOF_BYTES, Address, prove
from memplane.wire.methods import NO_REPLY, Failure, Reply, decode_message, method_of

P = ParamSpec("P")
T = TypeVar("T")
_READ_BYTES = 1 << 16


async def connect(address: Address, secret: bytes, service: object = None) -> Connection:
    """The server may call the exposed methods of `service`. Raises ConnectionError, within a few seconds."""
    loop = asyncio.get_running_loop()
    connection = Connection(secret, address.name, lambda _: service, is_server=False)
    try:
        async with asyncio.timeout(frames.HANDSHAKE_S):
            if address.port is None:
                await loop.create_unix_connection(lambda: connection, address.host)
            else:
                await loop.create_connection(lambda: connection, address.host, address.port)
    except OSError as error:
        raise ConnectionError(f"nothing answers at {address.host} ({type(error).__name__})") from None
    try:
        is_open = await asyncio.shield(connection.opened)
    except asyncio.CancelledError:
        connection.close()
        raise
    if not is_open:
        raise ConnectionError(f"the server at {address.host} did not complete the handshake")
    return connection


class BlockingClient:
    """Each thread has a connection of its own, made when it is needed. So a thread's calls arrive in order.

    A call raises ConnectionError if the server is gone or late, and ApiError if the method did.
    """

    def __init__(self, address: Address, secret: bytes, deadline_s: float) -> None:
        """`deadline_s` is for any one wait on the socket."""
        self._address = address
        self._secret = secret
        self._deadline_s = deadline_s
        self._own = threading.local()
        self._streams: weakref.WeakSet[socket.socket] = weakref.WeakSet()
        self._streams_lock = threading.Lock()
        self._is_closed = False

    @overload
    def call(self, method: Callable[Concatenate[Any, P], Awaitable[T]], *args: P.args, **kwargs: P.kwargs) -> T: ...
    @overload
    def call(self, method: Callable[Concatenate[Any, P], T], *args: P.args, **kwargs: P.kwargs) -> T: ...
    def call(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        assert not kwargs
        declared = method_of(method)
        request = pack_or_refuse(declared.encode_call(NO_REPLY + 1, args))
        with self._connected() as stream:
            stream.sendall(request)
            reader = frames.FrameReader()
            while (frame := next(reader.feed(_receive(stream, _READ_BYTES)), None)) is None:
                pass
            reply = decode_message(frame)
        if isinstance(reply, Failure):
            raise reply.error
        assert isinstance(reply, Reply)
        return declared.decode_result(reply.result)

    def notify(self, method: Callable[Concatenate[Any, P], object], *args: P.args, **kwargs: P.kwargs) -> None:
        assert not kwargs
        request = pack_or_refuse(method_of(method).encode_call(NO_REPLY, args))
        with self._connected() as stream:
            stream.sendall(request)

    def wait_until_lost(self) -> None:
        """Sleeps, with no deadline, until the server has gone or `close` is called."""
        with suppress(ConnectionError), self._connected() as stream:
            poll = select.poll()
            poll.register(stream, select.POLLIN)
            poll.poll()
            raise ConnectionError("the connection was lost")

    def close(self) -> None:
        """Every call fails from now on, those under way on other threads included."""
        with self._streams_lock:
            self._is_closed = True
            for stream in self._streams:
                with suppress(OSError):  # Closing it would not wake a thread that waits on it.
                    stream.shutdown(socket.SHUT_RDWR)

    @contextmanager
    def _connected(self) -> Iterator[socket.socket]:
        stream: socket.socket | None = vars(self._own).pop("stream", None)
        try:
            if stream is None:
                stream = self._dial()
                with self._streams_lock:
                    if self._is_closed:
                        raise ConnectionError("the client is closed")
                    self._streams.add(stream)
                self._shake_hands(stream)
            yield stream
        except (OSError, msgspec.DecodeError, RecursionError) as error:
            if stream:
                stream.close()
            raise ConnectionError(str(error)) from None
        self._own.stream = stream

    def _dial(self) -> socket.socket:
        host, port, _ = self._address
        if port is not None:
            stream = socket.create_connection((host, port), self._deadline_s)
            stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            return stream
        with socket.socket(socket.AF_UNIX) as stream:
            stream.settimeout(self._deadline_s)
            stream.connect(host)
            return stream.dup()

    def _shake_hands(self, stream: socket.socket) -> None:
        name = self._address.name
        nonce = secrets.token_bytes(NONCE_BYTES)
        stream.sendall(nonce + prove(self._secret, name, "client", _receive_all(stream, NONCE_BYTES)))
        if not hmac.compare_digest(_receive_all(stream, PROOF_BYTES), prove(self._secret, name, "server", nonce)):
            raise ConnectionError("the server does not know the cluster's secret")


def _receive(stream: socket.socket, most_bytes: int) -> bytes:
    data = stream.recv(most_bytes)
    if not data:
        raise ConnectionError("the connection was lost")
    return data


def _receive_all(stream: socket.socket, num_bytes: int) -> bytes:
    data = b""
    while len(data) < num_bytes:
        data += _receive(stream, num_bytes - len(data))
    return data
