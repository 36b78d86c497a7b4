"""A rendered release on namespace nodes. It does with the manifests what KubeRay and the kubelets would."""

import json
import os
import subprocess
import sys
from pathlib import Path

import httpx
import yaml
from chart import container, groups, one, render, variables
from live_cluster import ENVIRONMENT, LiveCluster, client_of_every_ingress
from waiting import until

from memplane.benchmarks.namespaces import HEAD_IP, NamespaceCluster

VOLUMES = Path("/var/lib/memplane")


class RayService(LiveCluster):
    def __init__(self, folder, values, secret, profiles=(), while_starting=None):
        self.folder, self.values, self.objects = folder, values, render(*profiles, **values)
        self.secret = secret
        self._while_starting = while_starting
        self.url, self.key = f"http://{HEAD_IP}:8000", secret["ADMIN_KEY"]
        self.http = client_of_every_ingress(self.url, self.key)
        token = {"authorization": f"Bearer {os.environ['RAY_AUTH_TOKEN']}"}
        self.dashboard = httpx.Client(base_url=f"http://{HEAD_IP}:8265", headers=token, timeout=120, trust_env=False)
        head, workers = groups(self.objects)
        self.ray = NamespaceCluster(0, 0)
        self.ray.variables = secret | ENVIRONMENT
        self.ray.variables["RAY_ADDRESS"] = self.ray.address
        self.ray.head_variables = variables(head)
        self.ray.worker_variables = variables(workers)
        if redis := one(self.objects, "RayService")["spec"]["rayClusterConfig"].get("gcsFaultToleranceOptions"):
            self.ray.head_variables["RAY_REDIS_ADDRESS"] = redis["redisAddress"]
        self.ray.head_options = [*_flags(head), "--dashboard-host=0.0.0.0"]
        self.ray.worker_options = _flags(workers)
        self._environment = os.environ | ENVIRONMENT

    def __enter__(self):
        subprocess.run(["mount", "--bind", self.folder, VOLUMES.parent], check=True)  # Only in this namespace.
        (VOLUMES / "files").mkdir(parents=True)
        self.mount_secret()
        (VOLUMES / "models").symlink_to(os.environ.get("HF_HOME", Path.home() / ".cache/huggingface"))
        self.ray.__enter__()
        try:
            for _ in range(groups(self.objects)[1]["replicas"]):
                self.add_worker()
            self.apply(self.objects, self._while_starting)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error):
        self.ray.__exit__()
        subprocess.run(["umount", "--lazy", VOLUMES.parent], check=True)

    def add_worker(self, heir_of=None):
        (node := self.ray.add_worker()).mount_privately(VOLUMES / "kv", heir_of)
        return node

    def mount_secret(self):
        (VOLUMES / "secret").mkdir(exist_ok=True)
        for name, value in self.secret.items():
            (VOLUMES / "secret" / name).write_text(value)

    def apply(self, objects, meanwhile=None):
        self.objects = objects
        config = yaml.safe_load(one(objects, "RayService")["spec"]["serveConfigV2"])
        self.dashboard.put("/api/serve/applications/", json=config).raise_for_status()
        for name, content in one(objects, "ConfigMap")["data"].items():  # Late, as a kubelet would be.
            (VOLUMES / "files" / name).write_text(content)
        if meanwhile:
            meanwhile(self)
        until(lambda: self.application()["status"] == "RUNNING", 900, 2)

    def application(self):
        application = self.dashboard.get("/api/serve/applications/").json()["applications"]["memplane"]
        assert application["status"] != "DEPLOY_FAILED", json.dumps(application, indent=1)
        return application

    def node_of(self, pid):
        return next(node for node in self.ray.nodes if pid in node.pids())

    def pre_stop(self, node):
        group = groups(self.objects)[node is not self.ray.nodes[0]]
        python, *words = container(group)["lifecycle"]["preStop"]["exec"]["command"]
        assert python.endswith("/bin/python")
        (own,) = [each["name"] for each in container(group)["env"] if "status.podIP" in str(each)]
        node.run("env", f"{own}={node.ip}", sys.executable, *words)

    def logs(self):
        folder = Path("/tmp/ray/session_latest/logs")
        return "".join(path.read_text(errors="replace") for path in folder.rglob("*") if path.is_file())


def _flags(group):
    given = dict(group["rayStartParams"])
    if "labels" in group:
        given["labels"] = ",".join(f"{name}={value}" for name, value in group["labels"].items())
    return [f"--{name}" if value == "true" else f"--{name}={value}" for name, value in given.items()]
