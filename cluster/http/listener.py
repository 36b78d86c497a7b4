"""An ingress's own HTTP sockets."""

import asyncio
import socket
from typing import Any

import uvicorn
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from memplane.cluster.config.schema import HttpConfig
from memplane.cluster.http.acceptor import Acceptor

KEEP_ALIVE_S = 90
BACKLOG = 4096


def public_socket(http: HttpConfig) -> socket.socket:
    """Every process of the node that listens there takes a share of the connections."""
    return _listening_socket(http.host, http.port, is_shared=True)


def _listening_socket(host: str, port: int, *, is_shared: bool) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, port), family=family, backlog=BACKLOG, reuse_port=is_shared)


class _SocketWriter:
    """Writes to the body of a reply at once, as uvicorn's `send` would from a task."""

    def __init__(self, send: Any) -> None:
        self._cycle = send.__self__

    @property
    def is_ready(self) -> bool:
        cycle = self._cycle
        return bool(cycle.chunked_encoding) and not cycle.flow.write_paused and not cycle.transport.is_closing()

    def write(self, data: bytes) -> None:
        self._cycle.transport.write(b"%x\r\n%s\r\n" % (len(data), data))


class Listener:
    def __init__(self, app: ASGIApp, http: HttpConfig, node_ip: str | None) -> None:
        """With `node_ip`, it also takes the connections that other nodes forward, on a free port there."""
        self.forwarding_port: int | None = None
        self._app = app
        self._sockets = [public_socket(http)]
        if node_ip:
            self._sockets.append(_listening_socket(node_ip, 0, is_shared=False))
            self.forwarding_port = self._sockets[-1].getsockname()[1]
        config = uvicorn.Config(
            self._serve,
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=KEEP_ALIVE_S,
        )
        config.load()
        self._server = uvicorn.Server(config)
        self._server.lifespan = config.lifespan_class(config)
        self._acceptors: list[Acceptor] = []
        self._stopping: asyncio.Task[None] | None = None

    async def start(self) -> None:
        await self._server.startup([])  # Its main loop only keeps a clock, and would take our signals.
        self._acceptors = [Acceptor(each, self._new_protocol) for each in self._sockets]

    async def stop(self) -> None:
        """Returns once the open requests are answered."""
        self._stopping = self._stopping or asyncio.create_task(self._shut_down())
        await asyncio.shield(self._stopping)

    async def _shut_down(self) -> None:
        for acceptor in self._acceptors:
            await acceptor.close()
        await self._server.shutdown()

    def _new_protocol(self) -> asyncio.Protocol:
        config: Any = self._server.config
        return config.http_protocol_class(config, self._server.server_state, app_state={})

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        """A forwarded connection ends with its reply, so that a forwarder that is leaving knows when it may."""

        async def send_last(message: Message) -> None:
            if "status" in message:
                message["headers"] = [*message["headers"], (b"connection", b"close")]
            await send(message)

        scope["outlet"] = _SocketWriter(send)
        await self._app(scope, receive, send_last if scope["server"][1] == self.forwarding_port else send)
