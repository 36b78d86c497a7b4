"""vLLM's configuration for a GPU, and for an ingress that has none. Every GPU here is a stand-in."""

import asyncio
import json
import os
import shutil
from types import SimpleNamespace

import pytest
from tiny_models import SMALL

from memplane.engine.config import ModelConfig
from memplane.engine.download import ModelError, model_folder
from memplane.kvpool.link import LocalShard

pytestmark = pytest.mark.slow
GIB = 1 << 30
SHARD = LocalShard("absent", "absent", {})
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 64, "zero_point": True, "version": "gemm"}


def configure(codec="exact", **engine_args):
    from memplane.engine.arguments import engine_config, parse_arguments
    from memplane.engine.connector.pool_connector import transfer_config

    model = ModelConfig(name=SMALL, engine_args=engine_args)
    return engine_config(model, parse_arguments(model), transfer_config(SHARD, codec))


@pytest.fixture
def pretend_gpu(cpu_environment, monkeypatch):
    """Only our own arguments see it. vLLM resolves them for the CPU."""
    monkeypatch.setattr("memplane.engine.arguments.current_platform", SimpleNamespace(is_cuda_alike=lambda: True))


@pytest.mark.parametrize(
    ("model_type", "settings", "engine_args"),
    [
        ("llama", {"quantization_config": FP8}, {"enable_sleep_mode": True}),
        ("llama", {"quantization_config": AWQ}, {}),
        ("qwen3_next", {"quantization_config": FP8}, {}),
        ("mamba2", {}, {}),
    ],
)
def test_an_ingress_with_no_gpu_renders_for_models_that_need_one(
    cpu_environment, tmp_path, model_type, settings, engine_args
):
    from transformers import AutoConfig
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    from memplane.engine.protocols.app import Protocols
    from memplane.engine.protocols.prompter import Prompter

    architectures = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type]]
    config = AutoConfig.for_model(model_type, architectures=architectures, dtype="float16").to_dict() | settings
    (tmp_path / "config.json").write_text(json.dumps(config))
    for path in model_folder(SMALL).glob("tokenizer*.json"):
        shutil.copy(path, tmp_path)

    async def render():
        protocols = await Protocols(ModelConfig(name=str(tmp_path), alias="m", engine_args=engine_args)).start(None)
        tokens = await Prompter(protocols).render({"model": "m"}, [{"role": "user", "content": "Good day"}])
        return protocols.tokenizer.decode(tokens)

    assert "user\nGood day<|im_end|>" in asyncio.run(render())


def test_an_engine_does_not_fall_to_the_cpu_beside_a_gpu_that_it_cannot_see(cpu_environment, monkeypatch):
    monkeypatch.setattr("memplane.engine.gpus.why_unseen", lambda: "its driver does not answer")
    with pytest.raises(ValueError, match="its driver does not answer"):
        configure()


def test_a_misspelt_option_is_refused_with_the_nearest(cpu_environment):
    with pytest.raises(ModelError, match="The nearest is `max_model_len`"):
        configure(max_model_length=64)


def test_inherited_expandable_segments_stop_no_engine(cpu_environment, monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "max_split_size_mb:512,expandable_segments:True")
    config = configure()
    assert os.environ["PYTORCH_CUDA_ALLOC_CONF"] == "max_split_size_mb:512,expandable_segments:False"
    assert config.model_config.original_max_model_len is None and not config.parallel_config.worker_extension_cls


@pytest.mark.parametrize(("engine_args", "expected"), [({}, -1), ({"max_model_len": 1024}, 1024)])
def test_on_a_gpu_the_context_is_fitted_unless_it_is_given(pretend_gpu, engine_args, expected):
    assert configure(**engine_args).model_config.original_max_model_len == expected


@pytest.mark.parametrize("codec", ["exact", "int8"])
@pytest.mark.parametrize("utilization", [1.0, 0.99, 0.425])
def test_vllm_leaves_room_for_the_connector(pretend_gpu, codec, utilization):
    from vllm.utils.import_utils import resolve_obj_by_qualname
    from vllm.v1.worker.extensible_kv_cache import measure_kv_cache_bytes
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    from memplane.engine.device_memory import connector_bytes

    config, free = configure(codec), 79 * GIB
    worker = SimpleNamespace(vllm_config=config, init_device=int, init_snapshot=SimpleNamespace(free_memory=free))
    worker._resolve_requested_memory = lambda: int(80 * GIB * utilization)
    worker.requested_memory = worker._resolve_requested_memory()

    def cache_bytes():
        return measure_kv_cache_bytes(
            init_free_memory=free,
            free_memory=free - 10 * GIB,
            committed_bytes=0,
            requested_memory=worker.requested_memory,
            transient_peak_bytes=GIB,
        )

    without_room = cache_bytes()
    extension = resolve_obj_by_qualname(config.parallel_config.worker_extension_cls)
    WorkerWrapperBase.init_device(SimpleNamespace(vllm_config=config, worker=worker, _worker_extension_cls=extension))
    assert without_room - cache_bytes() == connector_bytes(codec)
    assert worker._resolve_requested_memory() == worker.requested_memory


def test_another_extension_does_not_silently_take_that_room(pretend_gpu):
    with pytest.raises(ModelError, match="worker_extension_cls"):
        configure(worker_extension_cls="theirs.Extension")


def test_the_room_covers_what_the_copiers_allocate(cpu_environment):
    from memplane.engine.device_memory import connector_bytes
    from memplane.kernels import block_codec, block_copy_cuda, token_copy

    plain = token_copy._AREA_BYTES["cuda"] + block_copy_cuda._CALIBRATION_BYTES + (128 << 20)  # With the disk's window.
    assert plain < connector_bytes("exact")
    assert plain + 2 * 3 * block_codec._AREA_BYTES["cuda"] < connector_bytes("fp8")
