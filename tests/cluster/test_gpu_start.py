"""Starting on GPUs. Every GPU here is a stand-in: a pretend NVML, PCI bus or amdsmi."""

import fcntl
import os
import re
import sys
from collections import namedtuple
from types import SimpleNamespace

import pynvml
import pytest

from memplane.actors.gpu_turns import sole_starter
from memplane.actors.replica import _check_device
from memplane.cluster.config.file import validate
from memplane.cluster.config.schema import Config, ConfigError
from memplane.cluster.launch import machine_checks, pool_size, preflight
from memplane.cluster.launch.application import Hardware, build_application
from memplane.cluster.launch.gpu_shares import share_gpus
from memplane.cluster.launch.launcher import running_cluster
from memplane.engine import gpus
from memplane.engine.channel.messages import ReplicaInfo
from memplane.engine.config import CPU_MODEL, GPU_MODEL, count_gpus
from memplane.engine.download import ModelError
from memplane.engine.reuse import CacheShape

GIB = 1 << 30
H100, MI300, RADEON_780M, NVIDIA_AUDIO = (
    ("0x10de", "0x030200"),
    ("0x1002", "0x120000"),
    ("0x1002", "0x030000"),
    ("0x10de", "0x040300"),
)
NO_LIBRARY = pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)
ROCM = gpus.TorchBuild(None, "7.2")


@pytest.fixture
def pretend_machine(tmp_path, monkeypatch):
    """By default, one H100 that works. An answer that is an error is raised."""

    def answering(answer):
        def call(*arguments):
            if isinstance(answer, Exception):
                raise answer
            return answer

        return call

    def pretend(device=H100, init=None, count=1, cuda=13000, capability=(9, 0), build=None, gke=False, **variables):
        (tmp_path / "pci" / "0").mkdir(parents=True)
        for name, text in zip(("vendor", "class"), device, strict=True):
            (tmp_path / "pci" / "0" / name).write_text(f"{text}\n")
        (tmp_path / "Python.h").touch()
        if gke:
            (tmp_path / "libnvidia-ml.so.1").touch()
        answers = {
            "nvmlInit": init,
            "nvmlShutdown": None,
            "nvmlDeviceGetCount": count,
            "nvmlDeviceGetHandleByIndex": 0,
            "nvmlDeviceGetCudaComputeCapability": capability,
            "nvmlSystemGetDriverVersion": "570.86",
            "nvmlSystemGetCudaDriverVersion_v2": cuda,
        }
        for name, answer in answers.items():
            monkeypatch.setattr(pynvml, name, answering(answer))
        monkeypatch.setattr(gpus, "PCI_DEVICES", tmp_path / "pci")
        monkeypatch.setattr(gpus, "GKE_LIBRARIES", tmp_path)
        monkeypatch.setattr(gpus, "torch_build", lambda: build or gpus.TorchBuild("13.0", None))
        monkeypatch.setattr(gpus.sysconfig, "get_path", lambda _: str(tmp_path))
        others = {name: value for name, value in os.environ.items() if not name.endswith("_VISIBLE_DEVICES")}
        monkeypatch.setattr(os, "environ", others | {"CC": sys.executable} | variables)

    return pretend


def configured(*models, **document):
    entries = [{"name": f"org/model{index}"} | model for index, model in enumerate(models or [{}])]
    return validate({"models": entries} | document, gpus.PCI_DEVICES)


def wide(size, replicas=1, key="tensor_parallel_size"):
    return {"replicas": replicas, "engine_args": {key: size}}


@pytest.mark.parametrize(
    ("machine", "expected"),
    [
        ({"cuda": 12080}, "driver is 570.86, and torch's CUDA 13 needs 580"),
        ({"cuda": NO_LIBRARY}, "does not offer CUDA.*NVIDIA_DRIVER_CAPABILITIES"),
        ({"capability": (7, 0)}, "capability 7.0, and vLLM needs 7.5"),
        ({"CC": "no-such-cc"}, "Triton needs a C compiler, and there is no no-such-cc"),
        ({"init": NO_LIBRARY}, "has an NVIDIA GPU.*Library Not Found.*nvidia-smi.*CUDA_VISIBLE_DEVICES"),
        ({"init": NO_LIBRARY, "gke": True}, "Add .* to LD_LIBRARY_PATH"),
        ({"count": 0}, "its driver lists none"),
        ({"build": gpus.TorchBuild(None, None)}, "torch is not built for CUDA"),
        ({"device": MI300, "init": NO_LIBRARY}, "AMD GPU.*build for ROCm"),
    ],
)
def test_up_the_doctor_and_a_replica_name_what_keeps_the_gpu_from_use(pretend_machine, tmp_path, machine, expected):
    pretend_machine(**machine)
    config = configured(state_dir=str(tmp_path / "state"), http={"port": preflight.free_port()})
    with pytest.raises(ConfigError, match=expected), running_cluster(config, print):
        pass
    findings = machine_checks.examine_machine(config)
    assert re.search(expected, next(message for level, message in findings if level == "error"))
    with pytest.raises(ModelError, match=expected):
        _check_device(on_cpu=False)


def test_triton_needs_pythons_headers_too(pretend_machine, tmp_path):
    pretend_machine()
    (tmp_path / "Python.h").unlink()
    assert "Install Python's headers" in gpus.why_unusable()


@pytest.mark.parametrize(
    ("machine", "count"),
    [
        ({}, 1),
        ({"count": 4, "CUDA_VISIBLE_DEVICES": "2, 0,-1,3"}, 2),
        ({"cuda": 12080, "build": gpus.TorchBuild("12.9", None)}, 1),
        ({"cuda": 12080, "VLLM_ENABLE_CUDA_COMPATIBILITY": "1"}, 1),
        ({"cuda": 12080, "CUDA_VISIBLE_DEVICES": ""}, 0),
        ({"init": NO_LIBRARY, "CUDA_VISIBLE_DEVICES": "-1", "CC": "no-such-cc"}, 0),
        ({"init": NO_LIBRARY, "device": RADEON_780M}, 0),
        ({"init": NO_LIBRARY, "device": NVIDIA_AUDIO}, 0),
    ],
)
def test_a_gpu_that_works_is_hidden_or_is_absent_stops_nothing(pretend_machine, machine, count):
    pretend_machine(**machine)
    assert (count_gpus(), gpus.why_unusable()) == (count, None)
    (model,) = Config().models
    assert (model.name, "max_model_len" in model.engine_args) == ((GPU_MODEL, False) if count else (CPU_MODEL, True))


def test_a_rocm_host_has_gpus(pretend_machine, monkeypatch):
    pretend_machine(device=MI300, init=NO_LIBRARY, build=ROCM, HIP_VISIBLE_DEVICES="0,1,2")
    amdsmi = SimpleNamespace(
        AmdSmiException=OSError, amdsmi_init=int, amdsmi_shut_down=int, amdsmi_get_processor_handles=lambda: range(8)
    )
    monkeypatch.setitem(sys.modules, "amdsmi", amdsmi)
    assert (count_gpus(), gpus.why_unusable()) == (3, None)


def test_a_node_whose_gpu_ray_could_not_count_does_not_fall_to_the_cpu(pretend_machine):
    pretend_machine(init=NO_LIBRARY)
    with pytest.raises(ModelError, match="has an NVIDIA GPU"):
        _check_device(on_cpu=True)


def test_a_replica_that_was_given_no_gpu_takes_none(pretend_machine):
    pretend_machine()
    _check_device(on_cpu=True)
    assert count_gpus() == 0
    with pytest.raises(ModelError, match="its node shows none"):
        _check_device(on_cpu=False)


@pytest.mark.parametrize(
    ("models", "nodes", "expected"),
    [
        ([{"replicas": 2}], [1], [(0.5, 0.425)]),
        ([{"replicas": 3}, wide(0.2, key="gpu_memory_utilization")], [1, 1], [(0.5, 0.425), (0.5, 0.2)]),
        ([{"replicas": 2}], [1, 1], [(1, None)]),
        ([wide("2", 2), {"replicas": 2}], [3, 3], [(2, None), (1, None)]),
        ([wide(8)], [], [(0, None)]),
    ],
)
def test_each_replica_is_given_its_part_of_the_gpus(models, nodes, expected):
    shares = share_gpus(configured(*models).models, nodes)
    assert [(count, model.engine_args.get("gpu_memory_utilization")) for model, count in shares] == expected


@pytest.mark.parametrize(
    ("model", "nodes", "expected"),
    [
        (wide(8), [4, 4], "needs 8 GPUs on one node, and no node has more than 4"),
        (wide("2"), [1, 1], "needs 2 GPUs on one node"),
        (wide(2, key="pipeline_parallel_size"), [1, 1], "needs 2 GPUs on one node"),
        (wide(2, key="prefill_context_parallel_size"), [1, 1], "needs 2 GPUs on one node"),
        (wide(2, replicas=3), [3, 3], "need 6 GPUs, each replica on one node, and the nodes have 3, 3"),
        (wide(0.9, 2, key="gpu_memory_utilization"), [1], "adds up to 1.80"),
        (wide(2, key="nnodes"), [1, 1], "`nnodes` cannot be set"),
    ],
)
def test_what_could_never_start_is_refused_at_once(model, nodes, expected):
    with pytest.raises(ConfigError, match=expected):
        build_application(configured(model), Hardware(nodes, [8] * len(nodes), is_alone=False))


def test_replicas_on_one_gpu_start_in_turn_and_those_on_two_together(tmp_path, monkeypatch):
    flock = fcntl.flock
    monkeypatch.setattr(fcntl, "flock", lambda file, how: flock(file, how | fcntl.LOCK_NB))  # To raise, and not wait.
    with pytest.raises(BlockingIOError), sole_starter(tmp_path, [0]), sole_starter(tmp_path, ["0"]):
        pass
    with sole_starter(tmp_path, [0]), sole_starter(tmp_path, [1]):
        pass


@pytest.mark.parametrize(
    ("num_gpus", "memory", "shared", "pool", "expected"),
    [
        (1, 200, 100, {}, 98),
        (1, 200, 16, {}, 14),
        (8, 2000, 1000, {}, 128),
        (1, 5, 100, {}, 1),
        (1, 200, 100, {"dram": "1GiB"}, 1),
        (0, 200, 100, {}, 1),
    ],
)
def test_behind_a_gpu_the_pool_is_sized_from_the_machine(monkeypatch, num_gpus, memory, shared, pool, expected):
    monkeypatch.setattr(preflight, "available_bytes", lambda: memory * GIB)
    monkeypatch.setattr("shutil.disk_usage", lambda _: namedtuple("Usage", "free")(shared * GIB))
    assert pool_size.for_this_machine(configured(pool=pool), num_gpus).pool.dram == expected * GIB


def test_on_other_nodes_the_pool_is_sized_from_their_object_stores():
    assert pool_size.for_nodes(configured(), 1, 64 * GIB).pool.dram == 48 * GIB


def test_the_room_is_told_in_tokens():
    cache = CacheShape(root="00", chunk_tokens=16, chunk_bytes=16 * 147_456, capacity_tokens=480_000)
    pool = configured(pool={"dram": "64GiB", "disks": [{"path": "kv", "capacity": "1TiB"}]}).pool
    line = pool_size.describe_room("qwen", ReplicaInfo("node", cache, {}, 256, 0.01, 262_144), pool)
    assert re.search("262,144 tokens.* 480,000 in each engine.* 466,032 in .* 64.0GiB .* 7,456,528 on its disks", line)
