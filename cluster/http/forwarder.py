"""Answers at the HTTP port of a node that has no ingress, by passing each connection's bytes to one that has.

So a Kubernetes Service may send a client to any pod. While no ingress runs at all, connections wait here.
"""

import asyncio
import logging
import random
from collections.abc import Callable
from contextlib import suppress

from memplane.cluster.config.schema import HttpConfig
from memplane.cluster.http.listener import BACKLOG, public_socket
from memplane.wire.keepalive import close_if_peer_vanishes
from memplane.wire.members import RETRY_S, Members

logger = logging.getLogger(__name__)
NOTICE_S = 10.0  # For Kubernetes to find that the probe fails, and to send its clients to other pods.
REBIND_S = 5.0
MAX_WAIT_S = 120.0
CONNECT_S = 2.0
MAX_CONNECTIONS = 8192
_READ_BYTES = 1 << 16
_PROBE = b"GET /-/healthz "
_HEALTHY = b"HTTP/1.1 200 OK\r\ncontent-length: 7\r\nconnection: close\r\n\r\nsuccess"
_LEAVING = b"HTTP/1.1 503 Service Unavailable\r\ncontent-length: 8\r\nconnection: close\r\n\r\ndraining"


class Forwarder:
    def __init__(self, http: HttpConfig, node: str, ingresses: Members) -> None:
        """Call on the event loop."""
        self._http = http
        self._node = node
        self._ingresses = ingresses
        self._open: set[asyncio.Task[None]] = set()
        self._changed = asyncio.Event()
        self._health = _HEALTHY
        ingresses.listeners.append(self._changed.set)
        self._listening = asyncio.create_task(self._listen_while_needed())

    async def drain(self) -> None:
        """Returns once the open connections have ended."""
        self._health = _LEAVING
        await asyncio.sleep(0 if self._has_ingress() else NOTICE_S)
        self._listening.cancel()
        await asyncio.gather(self._listening, *self._open, return_exceptions=True)

    def _has_ingress(self) -> bool:
        return any(member.node == self._node for member in self._ingresses.running.values())

    async def _listen_while_needed(self) -> None:
        await self._changed.wait()
        while True:
            await self._until(lambda: not self._has_ingress())
            try:
                server = await asyncio.start_server(self._forward, sock=public_socket(self._http), backlog=BACKLOG)
            except OSError as error:
                logger.warning("This node cannot answer at port %d: %s.", self._http.port, error)
                await asyncio.sleep(REBIND_S)
                continue
            try:
                await self._until(self._has_ingress)
            finally:
                server.close()

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._changed.clear()
            await self._changed.wait()

    async def _forward(self, client_reader: asyncio.StreamReader, client: asyncio.StreamWriter) -> None:
        task = asyncio.current_task()
        assert task
        try:
            with suppress(OSError):
                async with asyncio.timeout(MAX_WAIT_S):
                    start = await client_reader.read(_READ_BYTES)
                    if start.startswith(_PROBE):
                        client.write(self._health)
                    if not start or start.startswith(_PROBE) or len(self._open) >= MAX_CONNECTIONS:
                        return
                    self._open.add(task)
                    ingress_reader, ingress = await self._connect()
                close_if_peer_vanishes(ingress.transport)
                ingress.write(start)
                await asyncio.gather(_copy(client_reader, ingress), _copy(ingress_reader, client))
        finally:
            self._open.discard(task)
            client.close()

    async def _connect(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        while True:
            members = list(self._ingresses.running.values())
            for member in random.sample(members, len(members)):
                with suppress(OSError):
                    opening = asyncio.open_connection(member.address.host, member.http_port)
                    return await asyncio.wait_for(opening, CONNECT_S)
            await asyncio.sleep(RETRY_S)


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    """The end of either direction closes both, so an ingress learns that its client has gone."""
    try:
        with suppress(OSError):
            while data := await reader.read(_READ_BYTES):
                writer.write(data)
                await writer.drain()
    finally:
        writer.close()
