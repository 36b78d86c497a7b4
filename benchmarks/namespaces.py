"""Ray nodes in network namespaces of this machine, joined by a bridge with no route out.

    python -m memplane.benchmarks.namespaces COMMAND...

runs COMMAND in the namespace of the bridge, where it may make a `NamespaceCluster`.
"""

import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn, Self

import psutil

from memplane.benchmarks.data import BenchmarkError
from memplane.cluster.launch.environment import EVERY_CLUSTER

HEAD_IP = "10.77.0.1"
START_DEADLINE_S = 180.0
_INSIDE = "MEMPLANE_IN_NAMESPACE"
# UCX learns of network devices from /sys, and `ip netns` keeps its names in /run.
_SETUP = f"""
mount -t sysfs sysfs /sys && mount -t tmpfs tmpfs /run && ip link set lo up &&
ip link add bridge type bridge && ip address add {HEAD_IP}/24 dev bridge && ip link set bridge up && exec "$@"
"""


def is_inside() -> bool:
    return _INSIDE in os.environ


def enter(command: Sequence[str]) -> NoReturn:
    """Replace this process. It can download nothing from then on."""
    os.environ["PATH"] += ":/usr/sbin:/sbin"
    unshare = ["unshare", "--net", "--mount", *(["--map-root-user"] if os.geteuid() else [])]
    if not (shutil.which("ip") and shutil.which("unshare")) or subprocess.run([*unshare, "true"]).returncode:
        raise BenchmarkError("Network namespaces cannot be made. Install iproute2 and run as root, or give --address.")
    switches = {"HF_HUB_OFFLINE": "1", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1", "RAY_AUTH_MODE": "token"}
    # Across namespaces UCX would still use shared memory.
    switches |= {"RAY_AUTH_TOKEN": secrets.token_hex(32), "UCX_TLS": "tcp", _INSIDE: "1"}
    os.execvpe("unshare", [*unshare, "sh", "-c", _SETUP, "sh", *command], os.environ | EVERY_CLUSTER | switches)


def add_namespace(name: str, ip: str) -> None:
    """Make a network namespace that has this address on the bridge."""
    for words in (
        f"netns add {name}",
        f"link add {name} mtu 9000 type veth peer name eth0 mtu 9000 netns {name}",
        f"link set {name} master bridge up",
        f"-n {name} address add {ip}/24 dev eth0",
        f"-n {name} link set eth0 up",
        f"-n {name} link set lo up",
    ):
        subprocess.run(["ip", *words.split()], check=True)


def remove_namespace(name: str) -> None:
    subprocess.run(["ip", "link", "delete", name], check=False)
    subprocess.run(["ip", "netns", "delete", name], check=False)


class Node:
    def __init__(self, number: int, folder: Path, ray_options: Sequence[str], variables: Mapping[str, str]) -> None:
        """Number 1 is the head, which shares the caller's namespace."""
        self.ip = f"10.77.0.{number}"
        self.name = f"node{number}"
        self._prefix = ["ip", "netns", "exec", self.name] if number > 1 else []
        self._log = folder / f"{self.name}.txt"
        if self._prefix:
            add_namespace(self.name, self.ip)
        command = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", f"--node-ip-address={self.ip}"]
        command.append("--include-log-monitor=false")  # It sends logs to drivers, and ours take none.
        models = os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface"))
        # Without vLLM's cache, every replica and ingress would start one more process to inspect its model's class.
        inspected = os.environ.get("VLLM_CACHE_ROOT", str(Path.home() / ".cache/vllm"))
        homes = {"HOME": str(folder), "HF_HOME": models, "VLLM_CACHE_ROOT": inspected}
        self._environment = {**os.environ, **homes, "PYTHONUNBUFFERED": "1", **variables}
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [*self._prefix, *command, *ray_options],
                env=self._environment,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def wait_until_started(self) -> None:
        deadline_s = time.monotonic() + START_DEADLINE_S
        while "Ray runtime started" not in self._log.read_text():
            if self._process.poll() is not None or time.monotonic() > deadline_s:
                raise BenchmarkError(f"Ray did not start on {self.name}. It said: {self._log.read_text()[-500:]}")
            time.sleep(0.2)

    def run(self, *command: str) -> None:
        subprocess.run([*self._prefix, *command], env=self._environment, check=True)

    def mount_privately(self, folder: Path, heir_of: "Node | None" = None) -> None:
        """Give this node a folder of its own at that path, as if on its own disk; or the one that a dead node had."""
        own = folder.with_name(f"{folder.name}-{(heir_of or self).name}")
        own.mkdir(exist_ok=True)
        folder.mkdir(exist_ok=True)
        subprocess.run(
            ["nsenter", f"--target={self._process.pid}", "--mount", "mount", "--bind", own, folder], check=True
        )

    def pids(self) -> list[int]:
        if self._prefix:
            return list(map(int, subprocess.check_output(["ip", "netns", "pids", self.name]).split()))
        return [self._process.pid, *(child.pid for child in psutil.Process(self._process.pid).children(recursive=True))]

    def send(self, number: signal.Signals) -> None:
        for pid in self.pids():
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    def kill(self) -> None:
        if self._process.returncode is None:
            self.send(signal.SIGSTOP)  # So that none starts another.
            self.send(signal.SIGKILL)
            self._process.wait()


class NamespaceCluster:
    """A head that runs no replica, and workers of one core each."""

    address = f"{HEAD_IP}:6379"

    def __init__(self, num_workers: int, store_bytes: int) -> None:
        assert is_inside()
        self.nodes: list[Node] = []
        self._num_workers = num_workers
        self.variables = dict[str, str]()
        self.head_variables: dict[str, str] = {}
        self.worker_variables: dict[str, str] = {}
        self.head_options = ["--num-cpus=0", "--num-gpus=0", f"--object-store-memory={256 << 20}"]
        self.head_options.append("--include-dashboard=false")
        self.worker_options = ["--num-cpus=1", "--num-gpus=0", f"--object-store-memory={store_bytes}"]

    def __enter__(self) -> Self:
        self._folder = Path(tempfile.mkdtemp(prefix="memplane-"))
        (self._folder / "ray_bootstrap_config.yaml").write_text("{}")  # Or the head asks cloud metadata services.
        try:
            self.start_head()
            for _ in range(self._num_workers):
                self.add_worker()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error: object) -> None:
        for node in reversed(self.nodes):
            node.kill()
        for node in self.nodes[1:]:
            remove_namespace(node.name)
        shutil.rmtree(self._folder)

    def start_head(self) -> None:
        """The first, or one in the place of a head that was killed."""
        options = ["--head", *self.head_options]
        if self.nodes:  # As a new machine has. In the old one, Ray would take the workers for a head that still runs.
            options.append(f"--temp-dir={tempfile.mkdtemp(prefix='', dir=self._folder)}")
        self.nodes[:1] = [Node(1, self._folder, options, self.variables | self.head_variables)]
        self.nodes[0].wait_until_started()

    def add_worker(self) -> Node:
        """One at a time: nodes that start together choose the same names for their sockets."""
        options = [f"--address={self.address}", *self.worker_options]
        self.nodes.append(Node(len(self.nodes) + 1, self._folder, options, self.variables | self.worker_variables))
        self.nodes[-1].wait_until_started()
        return self.nodes[-1]


if __name__ == "__main__":
    try:
        enter(sys.argv[1:])
    except BenchmarkError as error:
        sys.exit(f"memplane: {error}")
