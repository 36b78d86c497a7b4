"""Reads between two NIXL agents of this process, as between two nodes, and prints the way that the bytes came."""

import os
import sys
import time

import numpy as np

from memplane.kvpool.transfer import transport
from memplane.kvpool.transfer.agent import TransferAgent, TransferError

PROBE_BYTES = 8 << 20
DEADLINE_S = 20.0


def probe() -> str:
    """Raises TransferError."""
    os.environ.setdefault("UCX_TLS", "^sm,self")  # Two nodes share no memory.
    source = np.ones(PROBE_BYTES, np.uint8)
    target = np.zeros(PROBE_BYTES, np.uint8)
    holder = TransferAgent("holder", [source])
    reader = TransferAgent("reader", [target])
    tcp_bytes = transport.tcp_bytes_received()
    deadline_s = time.monotonic() + DEADLINE_S
    handle = reader.begin_read(holder.agent_info, [source.ctypes.data], [target])
    while not reader.has_ended(handle):
        if time.monotonic() > deadline_s:
            raise TransferError("a read stalled")
        time.sleep(0.01)
    if not target.all():
        raise TransferError("a read brought the wrong bytes")
    name = transport.name_transport(PROBE_BYTES, transport.tcp_bytes_received() - tcp_bytes)
    reader.close()
    holder.close()
    return name


if __name__ == "__main__":
    try:
        print(probe())
    except TransferError as error:
        sys.exit(str(error))
