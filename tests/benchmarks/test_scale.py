import pytest

from memplane.benchmarks.scale import fleet, growth


@pytest.mark.slow
def test_the_memory_of_our_bookkeeping_grows_no_faster_than_sessions_or_their_contexts():
    base = growth.cost(4, 2048).peak_bytes
    assert base < growth.cost(40, 2048).peak_bytes < 11 * base
    assert base < growth.cost(4, 20480).peak_bytes < 11 * base


def test_the_projection_names_no_count_of_ingresses_once_each_is_filled_by_following_the_fleet(tmp_path, monkeypatch):
    for name, value in {"NUM_REPLICAS": 16, "NUM_NODES": 2, "_INDEXED": 1024}.items():
        monkeypatch.setattr(fleet, name, value)
    figures = fleet.project(tmp_path / "index", call_s=1)
    assert figures["following_cores"] >= figures["messages_per_s"] > 1 and "ingresses_needed" not in figures
    assert figures["view_share_of_disk"] < 1
