import shutil

import pytest
from tiny_models import save_tiny_model

from memplane.engine.channel.messages import Generation
from memplane.kvpool.index.keys import Media


@pytest.fixture(scope="module")
def root(cpu_environment, tiny_model):
    from vllm import EngineArgs

    from memplane.engine.connector.groups import CacheGroup, GroupKind, fit_chunks
    from memplane.engine.connector.identity import chunk_format

    def root(model=tiny_model, layout="BLHNC", block_size=32, window="", **options):
        config = EngineArgs(model=str(model), **({"dtype": "float32"} | options)).create_engine_config()
        geometry = fit_chunks(
            (CacheGroup(GroupKind.WINDOW if window else GroupKind.FULL, block_size, 1, window),), 1 << 20
        )
        return chunk_format(config, geometry, 1 << 20, [layout]).root

    return root


def test_the_same_weights_under_another_name_and_other_limits_have_the_same_root(root, tiny_model, tmp_path):
    copy = shutil.copytree(tiny_model, tmp_path / "copy")
    assert root(copy, max_model_len=512, served_model_name="other", max_num_seqs=3) == root()


def test_other_weights_at_the_same_path_have_another_root(root, tmp_path):
    assert root(save_tiny_model(tmp_path, seed=1)) != root(save_tiny_model(tmp_path, seed=2))


@pytest.mark.parametrize(
    "other",
    [
        {"dtype": "bfloat16"},
        {"layout": "LBHNC"},
        {"block_size": 64},
        {"window": "128"},
        {"load_format": "dummy"},
        {"hf_overrides": {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 10000.0}}},
        {"hf_overrides": {"rope_parameters": {"rope_type": "default", "rope_theta": 5000.0}}},
    ],
    ids=str,
)
def test_whatever_else_shapes_the_bytes_changes_the_root(root, other):
    assert root(**other) != root()


def test_the_router_finds_each_image_in_a_prompt_of_vllms():
    from vllm.multimodal.inputs import PlaceholderRange

    places = {"image": [PlaceholderRange(3, 40), PlaceholderRange(90, 8)]}
    prompt = {"mm_placeholders": places, "mm_hashes": {"image": ["cat", "dog"]}}
    assert Generation(prompt, None, "", {}).media == [Media("cat", 3, 40), Media("dog", 90, 8)]


def test_a_context_that_is_fitted_to_free_memory_leaves_the_identity_alone(cpu_environment, tiny_model):
    from vllm import EngineArgs

    from memplane.engine.connector.identity import model_identity

    rope = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 10000.0}}
    config = EngineArgs(model=str(tiny_model), max_model_len=-1, hf_overrides=rope).create_engine_config()
    length, config.model_config.max_model_len = config.model_config.max_model_len, 100
    assert model_identity(config)["rope_length"] == length
