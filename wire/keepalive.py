"""Makes the kernel notice a peer whose node has died or is cut off, and so closes no socket."""

import asyncio
import socket

PROBE_S = 10
GIVE_UP_S = 40


def close_if_peer_vanishes(transport: asyncio.BaseTransport) -> None:
    own = transport.get_extra_info("socket")
    if own.family == socket.AF_UNIX:
        return
    own.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    own.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, PROBE_S)
    own.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, PROBE_S)
    own.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * GIVE_UP_S)
