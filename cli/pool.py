"""`memplane pool`: a shard with no Ray, for stock `vllm serve`."""

import gc
import json
import logging
import os
import shlex
import signal
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NoReturn

from pydantic import ByteSize

from memplane.cli.output import CommandError, progress
from memplane.cluster.config.file import load_config, validate
from memplane.cluster.config.schema import ConfigError
from memplane.engine.config import count_gpus
from memplane.kvpool.config import PoolConfig
from memplane.kvpool.host import ShardHost
from memplane.kvpool.private_socket import PoolError, claimed, default_socket, private_socket
from memplane.kvpool.server import ShardServer
from memplane.kvpool.standalone import ListedShards
from memplane.kvpool.tiers.manifest import DiskError
from memplane.kvpool.unnamed_slab import unnamed_slab

REPORT_PERIOD_S = 10.0


def run_pool(file: Path | None, dram: str | None, disks: Sequence[str], socket: Path | None) -> None:
    logging.basicConfig(format="%(levelname)s %(message)s")
    try:
        config = pool_config(file, dram, disks)
        path = private_socket(socket or default_socket())
        if config.quotas:
            progress("pool.quotas has no effect here, because `vllm serve` has no tenants.")
        with claimed(path), unnamed_slab(config.dram) as slab:
            host = ShardHost(config, [slab], ListedShards(), "local", is_alone=True, awaits_purges=False)
            with closing(host):
                gc.freeze()  # Or each full collection would search every chunk that was recovered.
                host.listen_locally(path)
                _serve(host.server, config, path)
    except (ConfigError, PoolError, DiskError) as error:
        raise CommandError(str(error)) from None
    if config.shared:
        os._exit(0)  # All is closed, and Python would wait for any call that hangs in the store.


def pool_config(file: Path | None, dram: str | None, disks: Sequence[str]) -> PoolConfig:
    """Raises ConfigError."""
    if file and (dram is not None or disks):
        raise ConfigError(f"Give either a file, or --dram and --disk. In {file}, they are pool.dram and pool.disks.")
    if file:
        return load_config(file).pool
    section: dict[str, Any] = {"dram": dram, "disks": []}
    for disk in disks:
        folder, _, capacity = disk.rpartition("=")
        if not (folder and capacity):
            raise ConfigError(f"--disk needs a folder and a size, as in /mnt/nvme/kv=500GiB, and was given '{disk}'.")
        section["disks"].append({"path": folder, "capacity": capacity})
    return validate({"pool": section}, Path.cwd()).pool


def vllm_options(config: PoolConfig, socket: Path, *, on_gpu: bool) -> list[str]:
    transfer = {
        "kv_connector": "StockConnector",
        "kv_connector_module_path": "memplane.engine.connector.stock_connector",
        "kv_role": "kv_producer",  # It loads too. The connector says why this is not `kv_both`.
        "kv_connector_extra_config": {"socket": str(socket), "codec": config.codec},
    }
    room = ["--worker-extension-cls", "memplane.engine.device_memory.ConnectorMemoryReserve"] if on_gpu else []
    return ["--kv-transfer-config", json.dumps(transfer, separators=(",", ":")), *room]


def _serve(shard: ShardServer, config: PoolConfig, socket: Path) -> None:
    """SIGTERM acts as Ctrl-C does: the first flushes, and a second stops at once."""
    options = shlex.join(vllm_options(config, socket, on_gpu=count_gpus() > 0))
    with suppress(KeyboardInterrupt):
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # As it is under nohup.
                signal.signal(number, signal.default_int_handler)
        progress("Ready. Ctrl-C stops. Add this to each `vllm serve` on this machine:")
        print(options, flush=True)
        _report_changes(shard)
    if config.can_flush:
        with suppress(KeyboardInterrupt):
            _flush(shard)


def _report_changes(shard: ShardServer) -> NoReturn:
    last = ""
    while True:
        line = _holdings(shard)
        if line != last:
            _tell(line)
        last = line
        time.sleep(REPORT_PERIOD_S)


def _flush(shard: ShardServer) -> None:
    """It goes on serving meanwhile, so that the stores under way can end."""
    _tell("Writing out DRAM. A second Ctrl-C stops at once.")
    # On a thread, so that no interrupt lands in the shard's bookkeeping. Closing the shard ends it.
    num_unwritten = ThreadPoolExecutor(1).submit(shard.flush).result()
    if num_unwritten:
        _tell(f"{num_unwritten} chunks found no place.")
    _tell(_holdings(shard))


def _holdings(shard: ShardServer) -> str:
    state = shard.describe()
    parts = [_describe(tier["name"], tier) for tier in state["tiers"]]
    if shared := state.get("shared"):
        fault = shared["fault"] or "not listed yet"
        parts.append(_describe("shared", shared) if shared["up"] else f"shared: {fault}")
    return "; ".join(parts)


def _describe(name: str, tier: Mapping[str, Any]) -> str:
    words = f"{name}: {tier['chunks']} chunks, {_size(tier['bytes'])} of {_size(tier['capacity'])}"
    if tier.get("evictions"):
        words += f", {tier['evictions']} evicted"
    if faults := sum(tier.get(kind, 0) for kind in ("failed_reads", "failed_writes", "stalls")):
        words += f", {faults} faults"
    return words


def _tell(line: str) -> None:
    with suppress(OSError):  # A terminal that has closed must not cost the flush.
        progress(line)


def _size(num_bytes: int) -> str:
    return ByteSize(num_bytes).human_readable(separator=" ")
