"""The chart's manifests, on a real API server that holds KubeRay's schemas. No pod runs."""

import base64
import json
import os
import shutil
import subprocess
import tarfile
from functools import partial
from importlib import metadata
from pathlib import Path

import pytest
import yaml
from chart import K8S, container, groups, one, render, variables
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from guide import Reader
from programs import program
from waiting import until

from memplane.actors.mounted_secret import FOLDER_VARIABLE, secret_digest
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
FLEET = {
    "head": {"redis": {"address": "redis:6379"}},
    "worker": {"min": 3, "max": 5},
    "config": {
        "http": {"otlp_endpoint": "http://collector:4318"},
        "models": [{"name": "org/model", "replicas": {"prefill": 1, "decode": {"min": 2, "max": 4}}}],
        "tenants": {"acme": {"keys": [{"name": "app", "secret": "${APP_KEY}"}], "tokens_per_minute": 2_000_000}},
    },
}
PROFILES = {
    "cpu": ([], {}),
    "gpu": (["gpu"], {}),
    "gpu-with-extras": (["gpu"], EXTRAS),
    "ha": (["ha"], FLEET | {"shared": {"url": "s3://kv/pool", "endpoint": "http://s3:9000", "capacity": "1Ti"}}),
    "gpu-ha": (["gpu", "ha"], FLEET | {"shared": {"claim": "kv", "capacity": "1Ti"}, "serviceAccount": "default"}),
    "bench": (["bench"], {}),
    "gpu-bench": (["gpu", "bench"], {"bench": {"name": "reuse", "args": ["--rounds", 3], "dataClaim": "traces"}}),
}


def save_kubeconfig(path, port):
    cluster = {"server": f"https://127.0.0.1:{port}", "insecure-skip-tls-verify": True}
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "demo", "cluster": cluster}],
        "users": [{"name": "demo", "user": {"token": "test"}}],
        "contexts": [{"name": "demo", "context": {"cluster": "demo", "user": "demo"}}],
        "current-context": "demo",
    }
    path.touch(0o600)  # Helm warns of one that others can read.
    path.write_text(yaml.safe_dump(config))
    return path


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

    private = {"KUBECONFIG": str(save_kubeconfig(folder / "config", port)), "KUBECACHEDIR": str(folder / "cache")}
    execute = partial(subprocess.run, env=os.environ | private, capture_output=True, text=True)

    def run(*words, objects=None):
        return execute([program("kubectl"), *words], input=yaml.safe_dump_all(objects or []))

    run.helm = lambda *words: execute([program("helm"), *words])
    run.variables = private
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


def test_an_upgrade_follows_the_secret_and_is_refused_if_running_pods_would_miss_it(kubectl, tmp_path, monkeypatch):
    def upgrade(*values):
        return kubectl.helm("upgrade", "--install", "live", K8S / "chart", *(f"--set={each}" for each in values))

    secret = {"DATABASE_URL": "postgresql://db/é?a=b", "APP_KEY": "a\n", "ADMIN_KEY": "b", "a_key": ""}
    kubectl("create", "secret", "generic", "memplane", *(f"--from-literal={name}={secret[name]}" for name in secret))
    assert upgrade().returncode == upgrade("config.pool.policy=lru").returncode == 0
    for name, value in secret.items():
        (tmp_path / name).write_text(value)
    monkeypatch.setenv(FOLDER_VARIABLE, str(tmp_path))
    assert secret_digest() in kubectl("get", "rayservice/live", "--output=jsonpath={.spec.serveConfigV2}").stdout

    assert "--set suspend=true" in upgrade("worker.dram=2Gi").stderr
    assert upgrade("worker.dram=2Gi", "suspend=true").returncode == upgrade("worker.dram=3Gi").returncode == 0


def test_an_upgrade_is_refused_while_a_tenant_still_has_a_key_that_left_the_secret(kubectl, tmp_path):
    def upgrade(*secrets, **values):
        keys = [{"name": f"key{index}", "secret": secret} for index, secret in enumerate(secrets)]
        config = {"tenants": {"acme": {"keys": keys}}} if keys else {}
        file = tmp_path / "values.yaml"
        file.write_text(yaml.safe_dump({"secret": "keys", "env": {"OWN": "c"}, "config": config} | values))
        return kubectl.helm("upgrade", "--install", "no", K8S / "chart", "--values", file)  # YAML reads `no` as false.

    kubectl("create", "secret", "generic", "keys", "--from-literal=APP_KEY=a", "--from-literal=ADMIN_KEY=b")
    assert upgrade().returncode == upgrade().returncode == 0
    kubectl("patch", "secret", "keys", '--patch={"data": {"APP_KEY": null}}')

    assert "The Secret has no APP_KEY" in upgrade().stderr
    assert "The Secret has no APP_KEY" in upgrade("${ADMIN_KEY}", "${APP_KEY}").stderr
    assert "The Secret has no APP_KEY" in upgrade("sk-${APP_KEY:-off}").stderr
    assert upgrade("${ADMIN_KEY}", "${OWN}", "$${TEXT}").returncode == 0

    kubectl("delete", "secret", "keys")
    assert "The Secret has no ADMIN_KEY" in upgrade("${ADMIN_KEY}").stderr
    assert upgrade("${ADMIN_KEY}", suspend=True).returncode == 0
    assert "The Secret has no ADMIN_KEY" in upgrade("${ADMIN_KEY}", suspend=False).stderr


def test_the_guide_installs_a_valid_configuration_and_upgrades_it(kubectl, tmp_path, monkeypatch):
    (tmp_path / "k8s").symlink_to(K8S)
    kubeconfig = shutil.copy(kubectl.variables["KUBECONFIG"], tmp_path)  # The guide changes its namespace.
    with Reader(tmp_path, kubectl.variables | {"KUBECONFIG": kubeconfig}) as reader:
        reader.follow("kubernetes.md")

    def stored(name):
        return json.loads(kubectl("get", name, "--namespace=agents", "--output=json").stdout)

    for name, value in stored("secret/memplane")["data"].items():
        monkeypatch.setenv(name, base64.b64decode(value).decode())
    spec = stored("rayservice/agents")["spec"]
    (application,) = yaml.safe_load(spec["serveConfigV2"])["applications"]
    config = validate(application["args"]["config"], tmp_path)
    assert config.tenants["acme"].tokens_per_minute == 200_000
    assert container(spec["rayClusterConfig"]["headGroupSpec"])["image"] == "registry.example.com/memplane:second"
    assert not spec.get("suspend")


@pytest.mark.parametrize("name", ["ha", "gpu-ha"])
def test_the_fleets_values_reach_the_configuration_and_no_ingress_shares_a_node_or_the_head(name, monkeypatch):
    from memplane.cluster.launch.serve_app import NUM_TRIES, Arguments, build

    monkeypatch.setenv("DATABASE_URL", "postgresql://db/name")
    monkeypatch.setenv("APP_KEY", "a")
    profiles, values = PROFILES[name]
    objects = render(*profiles, **values)
    spec = one(objects, "RayService")["spec"]
    ingress = build(Arguments(**yaml.safe_load(spec["serveConfigV2"])["applications"][0]["args"]))._bound_deployment
    config = ingress.init_args[0]
    assert (config.models[0].min_replicas, config.tenants["acme"].tokens_per_minute) == (3, 2_000_000)
    assert config.http.otlp_endpoint and config.pool.shared.capacity == 1 << 40
    head, workers = groups(objects)
    assert ingress._replica_config.max_replicas_per_node == 1 and spec["excludeHeadPodFromServeSvc"]
    assert ingress.ray_actor_options["label_selector"] == {key: f"!{value}" for key, value in head["labels"].items()}
    assert variables(head)["RAY_SERVE_MAX_PER_REPLICA_RETRY_COUNT"] == str(NUM_TRIES)
    for group in (head, workers):
        mounts = {mount["mountPath"] for mount in container(group)["volumeMounts"]}
        assert variables(group)[FOLDER_VARIABLE] in mounts
        assert (str(Path(config.pool.shared.url).parent) in mounts) == ("claim" in values["shared"])


def test_a_benchmarks_report_goes_to_a_volume_that_outlives_the_job():
    objects = render("bench")
    head = groups(objects)[0]
    words = one(objects, "RayJob")["spec"]["entrypoint"].split()
    folder = str(Path(words[words.index("--json") + 1]).parent)
    (name,) = [mount["name"] for mount in container(head)["volumeMounts"] if mount["mountPath"] == folder]
    (volume,) = [each for each in head["template"]["spec"]["volumes"] if each["name"] == name]
    claim = one(objects, "PersistentVolumeClaim")["metadata"]
    assert volume["persistentVolumeClaim"]["claimName"] == claim["name"]
    assert claim["annotations"] == {"helm.sh/resource-policy": "keep"}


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


def test_a_release_that_reuses_older_values_gets_the_defaults_of_the_new_ones():
    redis = {"address": "redis:6379"}
    older = {"shared": None, "serviceAccount": None, "head": {"redis": redis | {"outageSeconds": None}}}
    assert render(**older) == render(head={"redis": redis})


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
        ({"head": {"redis": {"required": True}}}, "Set head.redis.address"),
        ({"config": {"http": {"placement": "any"}, "database": None}}, "need PostgreSQL"),
        ({"shared": {"url": "s3://kv"}}, "Set shared.capacity"),
        ({"shared": {"url": "s3://key:password@kv", "capacity": "1Ti"}}, "url"),
        ({"shared": {"url": "s3://kv", "claim": "kv", "capacity": "1Ti"}}, "Keep one"),
        ({"config": {"pool": {"shared": {}}}}, "see `shared`"),
    ],
)
def test_values_that_could_not_run_are_refused_with_the_cause(values, message):
    with pytest.raises(ValueError, match=message):
        render(**values)


def test_only_a_pod_that_was_given_gpus_looks_for_them():
    hidden = [variables(group).get("CUDA_VISIBLE_DEVICES") for group in (*groups(render()), *groups(render("gpu")))]
    assert hidden == ["", "", "", None]
