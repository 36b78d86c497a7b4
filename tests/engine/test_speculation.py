"""The configuration of speculation and of low-bit weights, checked without an engine."""

from types import SimpleNamespace

import pytest

from memplane.engine import speculation
from memplane.engine.config import ModelConfig
from memplane.engine.download import ModelError


@pytest.fixture
def configure(cpu_environment, tiny_model):
    from memplane.engine.arguments import engine_config, parse_arguments

    def configure(**args):
        model = ModelConfig(name=str(tiny_model), engine_args=args)
        return engine_config(model, parse_arguments(model), None)

    return configure


@pytest.fixture
def confined(cpu_environment, tiny_model):
    from vllm.engine.arg_utils import EngineArgs

    from memplane.engine.arguments import parse_arguments

    def confined(**given):
        args = EngineArgs.from_cli_args(parse_arguments(ModelConfig(name=str(tiny_model), engine_args=given)))
        speculation.confine(args)
        config = EngineArgs(model=str(tiny_model)).create_engine_config()
        return args.create_speculative_config(config.model_config, config.parallel_config)

    return confined


@pytest.mark.parametrize("args", [{"speculative_config": {"method": "suffix"}}, {"spec_method": "suffix"}])
def test_suffix_drafts_have_no_corpus_and_use_the_pool(confined, args):
    config = confined(**args)
    assert (config.suffix_decoding_max_cached_requests, config.suffix_decoding_corpus_tokens) == (0, 0)
    assert speculation.why_not_pooled(config) is None


def test_ngram_drafts_use_the_pool_and_so_do_only_the_drafts_whose_kv_the_keys_cover(confined):
    assert speculation.why_not_pooled(confined(spec_method="ngram", spec_tokens=3)) is None
    assert speculation.why_not_pooled(SimpleNamespace(method="eagle3")) is None
    assert "dflash" in speculation.why_not_pooled(SimpleNamespace(method="dflash"))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"method": "suffix", "suffix_decoding_corpus_tokens": 9}, "shared between tenants"),
        ({"method": "suffix", "suffix-decoding-max-cached-requests": 9}, "shared between tenants"),
        ({"method": "ngram", "rejection_sample_method": "fly"}, "did not choose"),
    ],
)
def test_a_shared_corpus_and_lossy_acceptance_are_refused(configure, given, message):
    with pytest.raises(ModelError, match=message):
        configure(speculative_config=given)


def test_quantised_weights_have_keys_of_their_own(configure):
    from memplane.engine.connector.identity import model_identity

    before = model_identity(config := configure())
    config.model_config.quantization = "fp8"
    assert model_identity(config) != before
