import pytest
import torch

from memplane.engine.cpu.batch_ops import prepare_mrope_positions_cpu
from memplane.engine.cpu.plugin import platform_class
from memplane.engine.cpu.sampling_ops import gumbel_sample_cpu

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.parametrize(
    ("has_gpu", "visible", "chosen"),
    [
        (False, None, True),
        (False, "0", True),
        (True, "", True),
        (True, "-1", True),
        (True, None, False),
        (True, "1,0", False),
        (True, "GPU-8932f937", False),
    ],
)
def test_the_platform_is_chosen_exactly_when_no_gpu_is_visible(has_gpu, visible, chosen, cpu_environment, monkeypatch):
    monkeypatch.setattr("vllm.platforms.cuda_platform_plugin", lambda: "cuda" if has_gpu else None)
    if visible is None:
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    else:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert (platform_class() is not None) == chosen


@pytest.mark.parametrize(
    ("name", "value"), [("torch.version.cuda", None), ("vllm.platforms.vllm_version_matches_substr", "cpu".__eq__)]
)
def test_other_builds_keep_their_own_platform(name, value, cpu_environment, monkeypatch):
    monkeypatch.setattr(name, value)
    assert platform_class() is None


def configure(**options):
    from vllm import EngineArgs

    return EngineArgs(model=MODEL, **options).create_engine_config()


def test_a_lone_engine_runs_eagerly_in_one_process(cpu_environment):
    config = configure()
    assert config.parallel_config.distributed_executor_backend == "uni"
    assert config.model_config.enforce_eager


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"kv_cache_dtype": "fp8"}, "quantised KV cache"),
        ({"quantization": "fp8"}, "quantised weights"),
        ({"compilation_config": {"mode": 3}}, "compilation"),
    ],
)
def test_what_needs_a_gpu_is_refused_at_start(options, cause, cpu_environment):
    with pytest.raises(ValueError, match=f"CPU platform does not support .*{cause}"):
        configure(**options)


def test_samples_follow_the_distribution_at_the_given_temperature():
    draws, logits = 4000, torch.tensor([1.0, 0.0, -1.0, -torch.inf])
    rows, positions = torch.zeros(draws, dtype=torch.int64), torch.arange(draws)
    tokens = gumbel_sample_cpu(
        logits.expand(draws, 4), rows, torch.tensor([2.0]), torch.tensor([5]), positions, True, False, False
    )
    # The tolerance is four standard errors.
    torch.testing.assert_close(tokens.bincount(minlength=4) / draws, (logits / 2).softmax(0), atol=0.032, rtol=0)


def test_multi_axis_positions_are_stored_ones_in_the_prompt_and_shifted_ones_after_it():
    stored = torch.arange(24, dtype=torch.int32).view(4, 6)  # Two requests, two axes.
    positions = torch.zeros(2, 3, dtype=torch.int64)
    deltas, rows, starts, prefill_lens, computed = map(torch.tensor, ([-2, 0], [0, 1], [0, 1, 3], [4, 5], [5, 1]))
    prepare_mrope_positions_cpu(positions, stored, deltas, rows, starts, prefill_lens, computed)
    assert positions.tolist() == [[3, 13, 14], [3, 19, 20]]
