"""What the connector works out for itself under stock `vllm serve`."""

import shutil
from types import SimpleNamespace

import pytest
from tiny_adapters import save_adapter
from tiny_models import SMALL

from memplane.engine.download import model_folder


@pytest.fixture
def config(cpu_environment, tiny_model):
    return SimpleNamespace(
        model_config=SimpleNamespace(model=str(tiny_model), revision=None, model_weights=""),
        load_config=SimpleNamespace(load_format="auto", download_dir=None),
        speculative_config=None,
        weight_transfer_config=None,
    )


def test_a_hub_name_leads_to_the_files_that_were_loaded(config):
    from memplane.engine.connector.identity import _folder, why_weights_unknown

    config.model_config.model = SMALL
    assert (_folder(config, config.model_config), why_weights_unknown(config)) == (model_folder(SMALL), None)


def test_weights_that_cannot_be_hashed_are_not_pooled(config, tmp_path):
    from memplane.engine.connector.identity import why_weights_unknown

    assert why_weights_unknown(config) is None
    for name in (str(tmp_path), "s3://bucket/model", "nobody/has-this"):
        config.model_config.model = name
        assert "not files at the top of a folder" in why_weights_unknown(config)
    config.load_config.load_format = "tensorizer"
    assert "tensorizer" in why_weights_unknown(config)
    config.weight_transfer_config = object()
    assert "replaced" in why_weights_unknown(config)


def test_an_adapter_has_its_contents_digest_until_it_changes_or_is_replaced(cpu_environment, tmp_path):
    from vllm.config import LoRAConfig
    from vllm.lora.request import LoRARequest

    from memplane.engine.connector.stock_inputs import AdapterDigests

    save_adapter(tmp_path / "red", 1)
    save_adapter(tmp_path / "blue", 2)
    shutil.copytree(tmp_path / "red", tmp_path / "crimson")
    names = ("red", "blue", "crimson", "absent")
    red, blue, crimson, absent = (LoRARequest(name, id, str(tmp_path / name)) for id, name in enumerate(names, 1))
    digests = AdapterDigests(LoRAConfig())
    digests.note_load(blue)
    assert None is not digests.digest(red) == digests.digest(crimson) != digests.digest(blue)
    shutil.copytree(tmp_path / "red", tmp_path / "blue", dirs_exist_ok=True)
    digests.note_load(LoRARequest("red", 1, crimson.lora_path, load_inplace=True))
    assert [digests.digest(each) for each in (red, blue, absent)] == [None] * 3


def test_prefills_that_share_a_batch_count_its_time_once_and_an_aborted_one_is_forgotten(cpu_environment):
    from vllm import SamplingParams
    from vllm.v1.request import Request, RequestStatus

    from memplane.engine.connector.prefill_timer import PrefillTimer

    timer = PrefillTimer()
    first, second, aborted = (Request(name, [0] * 1000, SamplingParams(), None) for name in "abc")
    second.num_computed_tokens = 400
    for request in (first, second, aborted):
        timer.begin(request, 10.0)
    aborted.status = RequestStatus.FINISHED_ABORTED
    timer.collect(11.0)
    assert timer.tokens_per_s == 1
    for request in (first, second):
        request.append_output_token_ids(0)
    timer.collect(12.0)
    assert timer.tokens_per_s == pytest.approx(800)


def test_vllms_own_workers_find_no_positions_in_a_callers_transfer_params(cpu_environment):
    from vllm import SamplingParams
    from vllm.distributed.kv_transfer.kv_connector.utils import (
        MROPE_POSITION_DELTA_KEY,
        get_transferred_mrope_position_delta,
    )
    from vllm.v1.request import Request

    from memplane.engine.connector.stock_connector import _drop_transfer_params

    config = SimpleNamespace(kv_transfer_config=SimpleNamespace(is_kv_consumer=True))
    params = SamplingParams(extra_args={"kv_transfer_params": {MROPE_POSITION_DELTA_KEY: 40}})
    request = Request("a", [0], params, None)
    assert get_transferred_mrope_position_delta(config, request.sampling_params) == 40
    _drop_transfer_params(request)
    assert get_transferred_mrope_position_delta(config, request.sampling_params) is None
