"""A cluster reached over HTTP; and `memplane up` as a user runs it, as a process of its own."""

import os
import random
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import yaml
from waiting import until

from memplane.cluster.launch.preflight import free_port

MEMPLANE = str(Path(sys.executable).with_name("memplane"))
ENVIRONMENT = {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}
_ROLES = {
    "acme": {"admin": ["use", "admin", "curate"], "app": ["use"], "reviewer": ["approve"]},
    "globex": {"admin": ["use", "admin", "curate"]},
}
TENANTS = {
    tenant: {"keys": [{"name": key, "secret": f"{tenant}-{key}", "roles": roles} for key, roles in keys.items()]}
    for tenant, keys in _ROLES.items()
}


def new_tokens(count):
    """A prompt that no earlier test has sent."""
    return random.SystemRandom().choices(range(100, 40000), k=count)


def client_of_every_ingress(url, key):
    """A connection stays with one ingress, so each request has a new one."""
    headers, limits = {"x-api-key": key} if key else {}, httpx.Limits(max_keepalive_connections=0)
    return httpx.Client(base_url=url, headers=headers, limits=limits, timeout=240, trust_env=False)


class Cluster:
    def __init__(self, folder, config, key=None, environment=None):
        port = free_port()
        self.folder, self.url, self.key = folder, f"http://127.0.0.1:{port}", key
        (folder / "memplane.yaml").write_text(
            yaml.safe_dump(config | {"http": config.get("http", {}) | {"port": port}})
        )
        self.http = client_of_every_ingress(self.url, key)
        self._environment = os.environ | ENVIRONMENT | (environment or {})

    def replicas(self, model):
        return [replica for replica in self.http.get("/v1/cluster").json()["replicas"] if replica["model"] == model]

    def shard(self):
        return next(iter(self.http.get("/v1/cluster").json()["shards"]), None)

    def complete(self, replica, prompt, max_tokens=6, cache="on", **fields):
        """Greedy tokens from one replica, and its account of what it reused."""
        body = {"model": replica["model"], "prompt": prompt, "max_tokens": max_tokens, "temperature": 0}
        body |= {"ignore_eos": True, "return_token_ids": True, "memplane": {"replica": replica["id"], "cache": cache}}
        reply = self.http.post("/v1/completions", json=body | fields).raise_for_status().json()
        account = reply["memplane"]
        assert account["replica"] == replica["id"]
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == sum(account["reused"].values())
        return reply["choices"][0]["token_ids"], account

    def command(self, *words):
        environment = self._environment | {"MEMPLANE_URL": self.url, "MEMPLANE_API_KEY": self.key or ""}
        return subprocess.run([MEMPLANE, *words], env=environment, capture_output=True, text=True, timeout=600)


class LiveCluster(Cluster):
    def __init__(self, folder, config, key=None, command=(MEMPLANE, "up"), environment=None):
        super().__init__(folder, config, key, environment)
        self._command, self._seen = [*command, str(folder / "memplane.yaml")], set()

    def __enter__(self):
        with (self.folder / "output.txt").open("w") as output:
            self.process = subprocess.Popen(self._command, stdout=output, stderr=output, env=self._environment)
        try:
            until(lambda: "Ready at" in self.output or self.process.poll() is not None, 900, 0.25)
            assert self.process.poll() is None, self.output
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error):
        self.processes()
        self.process.send_signal(signal.SIGTERM)
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(180)
        for process in self.survivors():
            process.kill()

    @property
    def output(self):
        return (self.folder / "output.txt").read_text()

    def processes(self):
        """Those that it has now. Each is remembered, so that one left behind can be found later."""
        with suppress(psutil.NoSuchProcess):
            root = psutil.Process(self.process.pid)
            self._seen.update([root, *root.children(recursive=True)])
        return self.survivors()

    def survivors(self):
        return [process for process in self._seen if is_running(process)]

    def kill_shard(self):
        os.kill(old := self.shard()["pid"], signal.SIGKILL)
        return until(lambda: (shard := self.shard()) and shard["pid"] != old and shard, 120)


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def reused(account):
    return {tier: count for tier, count in account["reused"].items() if count}


def wait_until_shared(cluster, first, second):
    def shares(writer, reader):
        cluster.complete(writer, prompt := new_tokens(40), 1)
        return reused(cluster.complete(reader, prompt, 1)[1])

    until(lambda: shares(first, second) and shares(second, first))
