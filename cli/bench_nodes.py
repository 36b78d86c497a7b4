"""The Ray nodes that a benchmark runs on."""

import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from memplane.benchmarks import namespaces
from memplane.cli.output import progress
from memplane.cluster.launch.preflight import SPARE_STORE_BYTES
from memplane.kvpool.config import DiskConfig


def need_nodes(address: str | None) -> None:
    """With no cluster to join, start this command again where it can make one."""
    if not address and not namespaces.is_inside():
        namespaces.enter([sys.executable, *sys.orig_argv[1:]])


@contextmanager
def ray_address(address: str | None, pool_bytes: int, disks: Sequence[DiskConfig] = ()) -> Iterator[str | None]:
    """Of the Ray cluster to use. None stands for one of a single node, started as `up` does."""
    if address or not namespaces.is_inside():
        yield address
    else:
        with namespace_nodes(pool_bytes, disks) as nodes:
            yield nodes.address


@contextmanager
def namespace_nodes(pool_bytes: int, disks: Sequence[DiskConfig]) -> Iterator[namespaces.NamespaceCluster]:
    progress("Starting three Ray nodes in network namespaces")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with namespaces.NamespaceCluster(2, pool_bytes + SPARE_STORE_BYTES) as nodes:
        for node in nodes.nodes[1:]:
            for disk in disks:
                node.mount_privately(disk.path)
        yield nodes
