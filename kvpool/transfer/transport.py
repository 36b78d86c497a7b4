"""Tells which way NIXL's bytes really came. It does not say, and falls back to TCP without a word."""

import socket
import struct
from contextlib import suppress
from pathlib import Path

_TCP_INFO = struct.Struct("=128xQ")  # Up to tcpi_bytes_received.


def has_opened_rdma() -> bool:
    return any(target.startswith("/dev/infiniband/uverbs") for target in _open_files().values())


def tcp_bytes_received() -> int:
    """By all of this process's sockets. Beside KV, the rest is little."""
    total = 0
    for descriptor, target in _open_files().items():
        if target.startswith("socket:"):
            with suppress(OSError), socket.fromfd(descriptor, socket.AF_INET, socket.SOCK_STREAM) as duplicate:
                total += _TCP_INFO.unpack(duplicate.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size))[0]
    return total


def name_transport(num_bytes: int, tcp_bytes: int) -> str:
    """Of a read of `num_bytes`, during which `tcp_bytes` came over TCP."""
    if 2 * tcp_bytes >= num_bytes:
        return "tcp"
    return "rdma" if has_opened_rdma() else "shared_memory"


def _open_files() -> dict[int, str]:
    targets = {}
    for link in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            targets[int(link.name)] = str(link.readlink())
    return targets
