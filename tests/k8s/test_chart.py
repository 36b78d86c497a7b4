"""The chart's manifests, on a real API server that holds KubeRay's schemas. No pod runs."""

import json
import os
import subprocess
import tarfile
from importlib import metadata
from pathlib import Path

import pytest
import yaml
from chart import K8S, container, groups, one, render, variables
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from programs import program
from waiting import until

from memplane.cluster.config.file import validate
from memplane.cluster.launch.environment import EVERY_ACTOR, EVERY_CLUSTER
from memplane.cluster.launch.preflight import SPARE_STORE_BYTES, free_port

pytestmark = pytest.mark.kubernetes
EXTRAS = {
    "image": {"tag": 7, "pullSecrets": [{"name": "registry"}]},
    "env": {"UCX_NET_DEVICES": "mlx5_0:1", "BIG": 1 << 30},
    "head": {"redis": {"address": "redis:6379", "passwordKey": "REDIS"}, "state": {"storageClass": "fast"}},
    "worker": {"annotations": {"k8s.v1.cni.cncf.io/networks": "rdma"}, "nodeSelector": {"kind": "gpu"}},
    "modelsClaim": "models",
    "networkPolicy": {"clients": [{"namespaceSelector": {}}]},
}
PROFILES = {
    "cpu": ([], {}),
    "gpu": (["gpu"], {}),
    "gpu-with-extras": (["gpu"], EXTRAS),
    "bench": (["bench"], {}),
    "gpu-bench": (["gpu", "bench"], {"bench": {"name": "reuse", "args": ["--rounds", 3], "dataClaim": "traces"}}),
}


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    if not (archive := next(Path(os.environ.get("MEMPLANE_BENCH_DATA", "/none")).glob("kuberay/*.tar.xz"), None)):
        pytest.skip("set MEMPLANE_BENCH_DATA to a folder with an archive of KubeRay's CRDs under kuberay/")
    folder, (port, store, peer) = tmp_path_factory.mktemp("kubernetes"), (free_port() for _ in range(3))
    with tarfile.open(archive) as crds:
        crds.extractall(folder / "crds", filter="data")
    form = serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
    (folder / "key.pem").write_bytes(ec.generate_private_key(ec.SECP256R1()).private_bytes(*form))
    (folder / "tokens.csv").write_text("test,test,1,system:masters\n")
    etcd = [program("etcd"), f"--listen-peer-urls=http://127.0.0.1:{peer}", "--unsafe-no-fsync"]
    etcd += [f"--{kind}-client-urls=http://127.0.0.1:{store}" for kind in ("listen", "advertise")]
    server = [program("kube-apiserver"), f"--etcd-servers=http://127.0.0.1:{store}", f"--secure-port={port}"]
    server += ["--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"]
    server += ["--cert-dir=.", "--token-auth-file=tokens.csv", "--service-account-issuer=test"]
    server += ["--service-account-key-file=key.pem", "--service-account-signing-key-file=key.pem"]

    def run(*words, objects=None):
        options = [f"--server=https://127.0.0.1:{port}", "--token=test", "--insecure-skip-tls-verify"]
        command = [program("kubectl"), *options, f"--cache-dir={folder}/cache", "--kubeconfig=/dev/null", *words]
        return subprocess.run(command, input=yaml.safe_dump_all(objects or []), capture_output=True, text=True)

    with (folder / "log.txt").open("w") as log:
        started = [subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) for command in (etcd, server)]
    try:
        until(lambda: run("get", "--raw=/readyz").stdout == "ok", 180, 1)
        assert not run("apply", "--server-side", "--recursive", "-f", folder / "crds").returncode
        assert not run("wait", "--for=condition=established", "--timeout=120s", "crd", "--all").returncode
        yield run
    finally:
        for process in started:
            process.kill()
            process.wait()


def apply(kubectl, namespace, objects):
    return kubectl("apply", "--server-side", "--validate=strict", "-n", namespace, "-f", "-", objects=objects)


@pytest.mark.parametrize("name", PROFILES)
def test_the_server_takes_each_profile_and_its_pods(kubectl, name):
    profiles, values = PROFILES[name]
    objects = render(*profiles, **values)
    level = {"pod-security.kubernetes.io/enforce": "privileged" if "gpu" in profiles else "restricted"}
    namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": level}}
    account = {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "default"}}
    # A custom resource's schema knows a pod's fields, but not its rules.
    templates = [group["template"] for group in groups(objects)]
    templates += [each["spec"]["submitterPodTemplate"] for each in objects if each["kind"] == "RayJob"]
    pods = [
        {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": each["metadata"] | {"name": f"pod-{index}"},
            "spec": each["spec"],
        }
        for index, each in enumerate(templates)
    ]
    run = apply(kubectl, name, [namespace, account, *objects, *pods])
    assert (run.returncode, run.stderr) == (0, "")
    chosen = one(objects, "NetworkPolicy")["spec"]["podSelector"]["matchLabels"]
    assert all(chosen.items() <= pod["metadata"]["labels"].items() for pod in pods)


def test_the_server_refuses_a_misspelt_field(kubectl):
    service = one(render(), "RayService")
    service["spec"]["rayClusterConfig"]["authOption"] = {}
    assert "authOption" in apply(kubectl, "default", [service]).stderr


@pytest.mark.parametrize("profiles", [[], ["gpu"]])
def test_the_configuration_is_valid_and_the_pods_have_room_for_it(profiles, monkeypatch):
    from ray.serve.schema import ServeDeploySchema

    from memplane.cluster.launch.serve_app import Arguments, build

    for name, value in {"DATABASE_URL": "postgresql://db/name", "APP_KEY": "a", "ADMIN_KEY": "b"}.items():
        monkeypatch.setenv(name, value)
    spec, workers = one(objects := render(*profiles), "RayService")["spec"], groups(objects)[1]
    (application,) = ServeDeploySchema(**yaml.safe_load(spec["serveConfigV2"])).applications
    arguments = Arguments(**application.args)
    config, store = validate(arguments.config, arguments.folder), int(workers["rayStartParams"]["object-store-memory"])
    volumes = {volume["name"]: volume for volume in workers["template"]["spec"]["volumes"]}
    assert config.pool.dram + SPARE_STORE_BYTES == store < int(volumes["shared-memory"]["emptyDir"]["sizeLimit"])
    mounts = {Path(mount["mountPath"]) for mount in container(workers)["volumeMounts"]}
    assert {config.pool.disks[0].path.parent, config.state_dir.parent, arguments.folder} <= mounts
    replicas = build(arguments)._bound_deployment.init_args[-1][0]._bound_deployment
    assert replicas.ray_actor_options["num_gpus"] == len(profiles)
    assert spec["rayClusterConfig"]["rayVersion"] == metadata.version("ray")


@pytest.mark.parametrize("host_path", ["", "/mnt/kv"])
def test_an_erasure_waits_only_for_a_disk_that_outlives_its_pod(host_path):
    spec = one(render(worker={"disk": {"hostPath": host_path}}), "RayService")["spec"]
    (application,) = yaml.safe_load(spec["serveConfigV2"])["applications"]
    assert application["args"]["config"]["pool"].get("ephemeral_disks", False) == (not host_path)


@pytest.mark.parametrize(("profiles", "switches"), [([], EVERY_ACTOR), (["bench"], EVERY_CLUSTER)])
def test_pods_have_the_switches_that_a_local_cluster_has(profiles, switches):
    for group in groups(render(*profiles)):
        assert switches.items() <= variables(group).items()
    assert yaml.safe_load((K8S / "chart/Chart.yaml").read_text())["appVersion"] == metadata.version("memplane")


@pytest.mark.parametrize(("rdma", "asked"), [(None, set()), ({"rdma/hca": None, "rdma/ib": 1}, {"rdma/ib"})])
def test_rdma_can_be_left_out_or_renamed(rdma, asked):
    worker = container(groups(render("gpu", worker={"rdma": rdma}, env=None))[1])
    assert worker["resources"]["limits"].keys() - {"cpu", "memory", "nvidia.com/gpu"} == asked


def test_a_large_number_keeps_its_digits():
    objects = render("bench", image={"tag": 20261229}, bench={"args": ["--context", 1 << 20]})
    assert container(groups(objects)[0])["image"] == "memplane:20261229"
    assert one(objects, "RayJob")["spec"]["entrypoint"].endswith("'1048576'")


def test_a_users_text_stays_text():
    text = '\ufeff{{ fail "x" }}\r\n---\nkind: "Pod" # é $(HOME)\n'
    objects = render(files={"a.cedar": text}, config={"templates": {"a": {"const": text, "max": 1 << 40}}})
    arguments = yaml.safe_load(one(objects, "RayService")["spec"]["serveConfigV2"])["applications"][0]["args"]
    assert one(objects, "ConfigMap")["data"]["a.cedar"] == text
    assert json.dumps(arguments["config"]["templates"]) == json.dumps({"a": {"const": text, "max": 1 << 40}})
    entrypoint = one(render("bench", bench={"args": ["it's; $(x)"]}), "RayJob")["spec"]["entrypoint"]
    assert subprocess.check_output(["sh", "-c", f"printf '%s\\n' {entrypoint}"], text=True).endswith("\nit's; $(x)\n")


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"worker": {"min": 3}}, "Raise worker.max"),
        ({"worker": {"dram": "8Gi"}}, "worker.memory must hold"),
        ({"worker": {"dram": "8GB"}}, "dram"),
        ({"worker": {"gpu": 1}}, "gpu"),
        ({"image": {"tag": 1.10}}, "tag"),
        ({"bench": {"name": "peers"}}, "replay"),
        ({"config": {"pool": {"dram": "2GiB"}}}, "see worker.dram"),
        ({"config": {"policy": "absent.cedar"}}, "--set-file"),
    ],
)
def test_values_that_could_not_run_are_refused_with_the_cause(values, message):
    with pytest.raises(ValueError, match=message):
        render(**values)


def test_only_a_pod_that_was_given_gpus_looks_for_them():
    hidden = [variables(group).get("CUDA_VISIBLE_DEVICES") for group in (*groups(render()), *groups(render("gpu")))]
    assert hidden == ["", "", "", None]
