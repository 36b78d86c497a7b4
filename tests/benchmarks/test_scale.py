import pytest

from memplane.benchmarks.model_files import token_counter
from memplane.benchmarks.overhead.random_model import TOKENIZER_MODEL
from memplane.benchmarks.scale import balance, fleet, growth, live, setting
from memplane.benchmarks.scale.chats import NUM_TURNS, Chats


@pytest.mark.slow
def test_the_memory_of_our_bookkeeping_grows_no_faster_than_sessions_or_their_contexts():
    base = growth.cost(4, 2048).peak_bytes
    assert base < growth.cost(40, 2048).peak_bytes < 11 * base
    assert base < growth.cost(4, 20480).peak_bytes < 11 * base


def test_the_projection_names_no_count_of_ingresses_once_each_is_filled_by_following_the_fleet(tmp_path, monkeypatch):
    for name, value in {"NUM_REPLICAS": 16, "NUM_NODES": 2, "_INDEXED": 1024}.items():
        monkeypatch.setattr(fleet, name, value)
    figures = fleet.project(tmp_path / "index", call_s=1, serving_s=0.01)
    assert figures["following_cores"] >= figures["messages_per_s"] > 1 and "ingresses_needed" not in figures
    assert figures["view_share_of_disk"] < 1


@pytest.mark.slow
def test_many_ingresses_keep_a_large_fleet_balanced_and_its_reuse():
    figures = balance.measure(num_replicas=128, num_ingresses=32)
    assert figures["simulated_reuse"] > 0.99
    assert figures["simulated_busiest_node"] < 1.5
    assert figures["simulated_p99_over_hashing"] < 1


@pytest.mark.slow
def test_the_chats_are_as_long_as_the_projection_says():
    count = token_counter(TOKENIZER_MODEL)
    chats = Chats()
    messages = chats.messages("one")
    assert messages[:-2] == chats.messages("one", NUM_TURNS - 1)
    assert sum(count(each["content"]) for each in messages) == pytest.approx(setting.PROMPT_TOKENS, rel=0.02)


@pytest.mark.slow
@pytest.mark.soak
def test_a_real_ingress_serves_a_thousand_stand_ins_from_the_usual_limit_on_open_files(tmp_path, monkeypatch):
    monkeypatch.setattr(live, "NUM_CLIENTS", 8)
    (costs,) = live.measure(tmp_path, [setting.NUM_NODES], (100, 100), print)
    assert 0 < costs.decision_s < costs.request_s < costs.unseen_request_s
