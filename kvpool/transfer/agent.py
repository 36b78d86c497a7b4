"""One-sided reads of other shards' slabs, through NIXL's UCX backend: RDMA where it finds a NIC, and TCP otherwise."""

import ctypes
import os
import resource
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from memplane.kvpool.tiers.slab import Buffer

_PROGRESS_WAIT_US = 100_000  # At NIXL's default of 0, its progress thread takes a whole core.
_UCX_SETTINGS = {
    "UCX_WARN_UNUSED_ENV_VARS": "n",
    "UCX_TCP_CONN_NB": "y",  # Or connecting to a node that is cut off would block for minutes.
    # Over TCP a read is emulated with messages of this size. At the default it is little more than half as fast.
    "UCX_TCP_TX_SEG_SIZE": "128k",
    "UCX_TCP_RX_SEG_SIZE": "128k",
    "UCX_BUILTIN_MEMCPY_MAX": "0",  # The C library's is quicker.
    "UCX_TCP_TX_BUFS_GROW": "4",
    "UCX_TCP_RX_BUFS_GROW": "4",
}


class TransferError(Exception):
    """No more bytes will move."""


class AgentInfo(NamedTuple):
    """What another agent needs in order to read this one's memory."""

    name: str
    metadata: bytes


class TransferAgent:
    """Any thread may call it."""

    def __init__(self, name: str, slabs: Sequence[Buffer]) -> None:
        """Raises TransferError."""
        for setting, value in _UCX_SETTINGS.items():
            os.environ.setdefault(setting, value)
        if Path("/dev/infiniband").exists():
            resource.setrlimit(resource.RLIMIT_MEMLOCK, resource.getrlimit(resource.RLIMIT_MEMLOCK)[1:] * 2)
            with suppress(OSError):  # The wheel's own copy cannot use the machine's drivers, and silently leaves TCP.
                ctypes.CDLL("libibverbs.so.1", ctypes.RTLD_GLOBAL)
        from nixl import _bindings as nixl

        self._nixl: Any = nixl
        self._errors = tuple(
            kind for kind in vars(nixl).values() if isinstance(kind, type) and issubclass(kind, Exception)
        )
        self._meeting = threading.Lock()
        config = self._nixl.nixlAgentConfig()
        config.useProgThread = True
        config.pthrDelay = _PROGRESS_WAIT_US
        config.syncMode = self._nixl.NIXL_THREAD_SYNC_STRICT
        try:
            self._agent = self._nixl.nixlAgent(name, config)
            self._agent.createBackend("UCX", {})
            regions = [(slab.ctypes.data, len(slab), 0, "") for slab in slabs]
            self._agent.registerMem(self._nixl.nixlRegDList(self._nixl.DRAM_SEG, regions), [])
        except self._errors as error:
            raise TransferError(f"NIXL did not start ({error})") from None
        self.agent_info = AgentInfo(name, self._agent.getLocalMD())

    def begin_read(self, peer: AgentInfo, addresses: Sequence[int], into: Sequence[Buffer]) -> int:
        """Returns a handle for `has_ended`. Nothing can stop the read: `into` is in use until then."""
        sizes = [len(buffer) for buffer in into]
        local, remote = (
            self._nixl.nixlXferDList(
                self._nixl.DRAM_SEG, [(start, size, 0) for start, size in zip(starts, sizes, strict=True)]
            )
            for starts in ([buffer.ctypes.data for buffer in into], addresses)
        )
        handle = None
        try:
            with self._meeting:
                if self._agent.checkRemoteMD(peer.name, remote) != self._nixl.NIXL_SUCCESS:
                    self._agent.loadRemoteMD(peer.metadata)
            handle = self._agent.createXferReq(self._nixl.NIXL_READ, local, remote, peer.name, b"", [])
            self._agent.postXferReq(handle, b"")
        except self._errors as error:
            raise self._failure(handle, error) from None
        return handle

    def has_ended(self, handle: int) -> bool:
        """After True or a TransferError, the handle is gone."""
        try:
            if self._agent.getXferStatus(handle) == self._nixl.NIXL_IN_PROG:
                return False
        except self._errors as error:
            raise self._failure(handle, error) from None
        self._agent.releaseXferReq(handle)
        return True

    def forget(self, peer: AgentInfo) -> None:
        """Of a shard that has died, or from which no read is under way."""
        with self._meeting, suppress(*self._errors):
            self._agent.invalidateRemoteMD(peer.name)

    def close(self) -> None:
        del self._agent

    def _failure(self, handle: int | None, error: Exception) -> TransferError:
        if handle is not None:
            with suppress(*self._errors):
                self._agent.releaseXferReq(handle)
        return TransferError(str(error))
