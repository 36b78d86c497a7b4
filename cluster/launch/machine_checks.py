"""What `memplane doctor` finds of this machine. It may run beside a cluster that is up."""

import os
import re
import resource
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import closing
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from memplane.agents.preflight import Finding
from memplane.cluster.config.schema import Config, ConfigError
from memplane.cluster.launch import pool_size, preflight
from memplane.cluster.launch.preflight import readable
from memplane.engine import gpus
from memplane.engine.config import ReplicaRange, count_gpus
from memplane.engine.download import ModelError, local_folder
from memplane.kvpool.config import DiskConfig
from memplane.kvpool.tiers.disk_files import DiskFiles, FolderInUse
from memplane.kvpool.tiers.manifest import DiskError

RDMA_DEVICES = Path("/dev/infiniband")
PROBE_DEADLINE_S = 90
_CAP_IPC_LOCK = 1 << 14
_RAISE_MEMLOCK = "Set LimitMEMLOCK=infinity for the service or container runtime, or run `ulimit -l unlimited`."


def examine_machine(config: Config) -> Iterator[Finding]:
    if is_node := "RAY_ADDRESS" in os.environ:  # As in a pod: Ray runs already, and this is one of its nodes.
        first = config.models[0].model_copy(update={"replicas": ReplicaRange()})
        config = config.model_copy(update={"models": [first]})
    is_up = is_node or preflight.is_state_locked(config.state_dir)
    if not is_up:
        config = pool_size.for_this_machine(config, count_gpus())
    for check in (_versions, _gpus, _port, _memory, _shared_memory, _locked_memory, _transport):
        try:
            yield from check(config, is_up)
        except (ConfigError, ModelError) as error:
            yield Finding("error", str(error))
    for disk in config.pool.disks:
        yield from _disk(disk, is_up)


def _versions(config: Config, is_up: bool) -> Iterator[Finding]:
    pins = (re.fullmatch(r"([\w-]+)(?:\[.*\])?==(\S+)", each) for each in metadata.requires("memplane") or ())
    found = [f"memplane {metadata.version('memplane')}", f"Python {sys.version.split()[0]}"]
    for name, wanted in (pin.groups() for pin in pins if pin):
        installed = next((each.version for each in metadata.distributions(name=name)), "none")
        found.append(f"{name} {installed}")
        if installed.partition("+")[0] != wanted:
            fix = f"Run `pip install {name}=={wanted}`."
            yield Finding("error", f"memplane leans on the internals of {name} {wanted}, and found {installed}. {fix}")
    yield Finding("note", f"Versions: {', '.join(found)}.")


def _gpus(config: Config, is_up: bool) -> Iterator[Finding]:
    preflight.check_gpus(config)
    yield Finding("note", f"GPUs: {count_gpus()}.")
    if count_gpus() and gpus.torch_build().cuda and not find_spec("flashinfer_cubin"):
        cause = "FlashInfer's kernels are not installed, so vLLM compiles them or, with no CUDA toolkit, goes without."
        yield Finding("note", f"{cause} `vllm download-kernels` installs them.")


def _port(config: Config, is_up: bool) -> Iterator[Finding]:
    if is_up:
        yield Finding("note", "The cluster is up, so its port and the memory that it holds are not counted against it.")
    else:
        preflight.check_port(config.http)
        yield Finding("note", f"Port {config.http.port} is free on {config.http.host}.")


def _memory(config: Config, is_up: bool) -> Iterator[Finding]:
    folders = [local_folder(model.name, model.revision) for model in config.models]
    for model in (model for model, folder in zip(config.models, folders, strict=True) if not folder):
        yield Finding("note", f"{model.name} will be fetched from the hub, and its weights are not counted here.")
    if not is_up:
        preflight.check_memory(config, folders, on_cpu=not count_gpus())
    yield Finding("note", f"Memory: {readable(preflight.available_bytes())} is free.")


def _shared_memory(config: Config, is_up: bool) -> Iterator[Finding]:
    preflight.check_shared_memory(config, is_up=is_up)
    total = readable(shutil.disk_usage("/dev/shm").total)
    dram = (
        "what was chosen at the start" if pool_size.is_automatic(config, count_gpus()) else readable(config.pool.dram)
    )
    yield Finding("note", f"Shared memory: /dev/shm has {total}, and pool.dram takes {dram}.")


def _locked_memory(config: Config, is_up: bool) -> Iterator[Finding]:
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]  # A shard raises its soft limit to this.
    capabilities = int(re.findall(r"CapEff:\s*(\w+)", Path("/proc/self/status").read_text())[0], 16)
    if limit == resource.RLIM_INFINITY or limit > config.pool.dram or capabilities & _CAP_IPC_LOCK:
        yield Finding("note", "Locked memory: the whole pool may be locked.")
    else:
        cause = f"Only {readable(limit)} of memory may be locked, and RDMA locks all of pool.dram."
        yield Finding("problem" if RDMA_DEVICES.exists() else "note", f"{cause} {_RAISE_MEMLOCK}")


def _transport(config: Config, is_up: bool) -> Iterator[Finding]:
    command = [
        sys.executable,
        "-m",
        "memplane.kvpool.transfer.probe",
    ]  # Apart, since a bad driver can crash its process.
    try:
        run = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=PROBE_DEADLINE_S)
        way = "" if run.returncode else run.stdout.split()[-1]
        cause = run.stderr.strip().rpartition("\n")[2]
    except subprocess.TimeoutExpired:
        way = ""
        cause = "no answer"
    if not way:
        fix = "Unset or correct UCX_TLS and UCX_NET_DEVICES, and check the network's drivers."
        yield Finding("problem", f"NIXL cannot read ({cause or 'it crashed'}), so nodes would share no KV. {fix}")
    elif way != "rdma" and RDMA_DEVICES.exists():
        fix = "Install libibverbs and its providers, check that `ibv_devinfo` shows an active port, and unset UCX_TLS."
        yield Finding("problem", f"There is an RDMA device, but a trial read by NIXL came over {way}. {fix}")
    else:
        hint = "" if way == "rdma" else f" For RDMA, the machine or pod needs a device under {RDMA_DEVICES}."
        yield Finding("note", f"Transport: a trial read by NIXL came over {way}.{hint}")


def _disk(disk: DiskConfig, is_up: bool) -> Iterator[Finding]:
    try:
        with closing(DiskFiles(disk.path, disk.capacity)) as files:
            is_direct: bool | None = files.is_direct
    except DiskError as error:
        if not (is_up and isinstance(error, FolderInUse)):
            yield Finding("error", str(error))
            return
        is_direct = None
    room = shutil.disk_usage(disk.path).free + sum(512 * path.stat().st_blocks for path in disk.path.glob("*.kv"))
    if room < disk.capacity:
        cause = f"{disk.path} has room for {readable(room)}, and its capacity is {readable(disk.capacity)}."
        yield Finding("problem", f"{cause} Lower the capacity, or free the space.")
    if is_direct is False:
        fix = "Put it on a local ext4 or XFS file system."
        yield Finding("problem", f"{disk.path} takes no direct I/O, so KV would pass through the page cache. {fix}")
    else:
        state = "takes direct I/O" if is_direct else "is in use by the cluster"
        yield Finding("note", f"Disk: {disk.path} {state}, and has room for {readable(room)}.")
