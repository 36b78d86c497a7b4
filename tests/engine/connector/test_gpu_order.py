"""The connector in the order of vLLM's GPU runner, with steps scheduled ahead. The GPU is a stand-in."""

import random
from concurrent.futures import Future

import pytest

ABORT_CHANCES = {"WAITING_FOR_REMOTE_KVS": 0.07}  # In each step.
LARGE_BLOCKS = "hybrid with large blocks"
on_each_model = pytest.mark.parametrize("engine", ["dense", "drafts", "windows", "hybrid", LARGE_BLOCKS], indirect=True)


@pytest.fixture(scope="module")
def engine(request, cpu_environment, tiny_model, tmp_path_factory):
    from pretend_engine import MODELS, pretend_engine

    with pretend_engine(MODELS[request.param], tiny_model, tmp_path_factory.mktemp("shard")) as engine:
        yield engine


def faults_in_history(engine, seed):
    """Conversations come, go on, fork and are aborted in a cache too small for them. Then all are read back."""
    rng = random.Random(seed)

    def new_tokens(most):
        return [rng.randrange(100, 999) for _ in range(rng.randint(1, most))]

    engine.begin()
    engine.gpu.be_erratic(seed)
    engine.share_of_failed_loads = rng.choice([0, 0.4])
    blocks = engine.scheduler.kv_cache_manager.block_pool
    requests = []
    taken = []  # As by other requests, so that a block is used again as soon as it is free.
    for _ in range(70):
        live = [each for each in requests if not each.is_finished()]
        if len(live) < 5 and rng.random() < 0.4:
            earlier = list(rng.choice(requests).all_token_ids) if requests and rng.random() < 0.75 else []
            prompt = earlier[: rng.choice([rng.randrange(150), 150])] + new_tokens(20 if earlier else 100)
            requests.append(engine.add(prompt, rng.choice([1, 3, 12, 50]), may_stop=True))
        for aborted in [each for each in live if rng.random() < ABORT_CHANCES.get(each.status.name, 0.02)]:
            engine.counts[f"aborts while {aborted.status.name}"] += 1
            engine.core.abort_requests([aborted.request_id])
        if rng.random() < 0.15:
            blocks.evict_blocks(set(range(1, blocks.num_gpu_blocks)))
        if rng.random() < 0.1:
            blocks.free_blocks(taken)
            taken = [] if taken else blocks.get_new_blocks(blocks.get_num_free_blocks())
        engine.step()
    blocks.free_blocks(taken)
    engine.forget()
    engine.counts["preemptions"] += sum(each.num_preemptions for each in requests)

    engine.be_steady()
    for request in requests:
        for tokens in {tuple(request.prompt_token_ids), tuple(request.all_token_ids)}:
            engine.add([*tokens, 1], 1)
    engine.forget()
    return engine.worker.faults


@on_each_model
@pytest.mark.parametrize("seeds", [range(2), pytest.param(range(2, 16), marks=pytest.mark.slow)], ids=str)
def test_no_block_is_read_before_it_lands_or_reused_before_it_is_stored(engine, seeds, caplog):
    engine.counts.clear()
    assert [(seed, fault) for seed in seeds for fault in faults_in_history(engine, seed)] == []
    assert "A copy to or from the KV pool failed" not in caplog.text
    if len(seeds) > 2:
        happened = {"failed loads", "preemptions", "aborts while RUNNING", "aborts while WAITING_FOR_REMOTE_KVS"}
        assert happened <= set(+engine.counts)


def pooled_prompt(engine, *lengths):
    """It has a checkpoint near each length."""
    engine.begin()
    for length in lengths:
        prompt = list(range(100, 100 + length))
        engine.add(prompt, 1)
        engine.forget()
    return prompt


@on_each_model
def test_a_hit_in_dram_runs_by_the_third_step(engine):
    """Beside a reply whose steps are scheduled ahead. Only a load with a fence needs the third."""
    prompt = pooled_prompt(engine, 75)
    engine.add([1, 2, 3], 20)
    for _ in range(4):
        engine.step()
    hit = engine.add(prompt, 1)
    num_steps = 0
    while hit not in engine.scheduler.running and num_steps < 10:
        engine.step()
        num_steps += 1
    num_computed = hit.num_in_flight_tokens
    engine.forget()
    assert (num_steps, num_computed) == (3 if {"draft", "state"} & set(engine.model.layers) else 2, 75 - 64)
    assert not engine.worker.faults


@on_each_model
def test_the_engine_goes_on_when_loads_fail_that_take_most_of_its_cache(engine):
    prompt = pooled_prompt(engine, 70, 170, 215)
    engine.share_of_failed_loads = 1
    requests = [engine.add(prompt[:length], 2) for length in (215, 70, 200)]
    engine.forget()
    assert [each.num_output_tokens for each in requests] == [2, 2, 2]
    assert not engine.worker.faults


@pytest.mark.parametrize("engine", ["hybrid"], indirect=True)
@pytest.mark.parametrize("has_fence", [True, False])
def test_a_load_waits_for_a_late_copy_of_a_state_into_the_block_that_it_was_given(engine, has_fence, monkeypatch):
    """An abort frees the copy's block at once. It is ours, so vLLM does not hold it for the step that is under way."""
    if not has_fence:
        without_the_loads_fence(engine, monkeypatch)
    prompt = pooled_prompt(engine, 40)
    aborted = engine.add(range(1, 30), 20)
    while aborted.num_computed_tokens < 32:
        engine.step()
    engine.core.abort_requests([aborted.request_id])
    engine.add(prompt, 1)
    engine.forget()
    assert bool(engine.worker.faults) != has_fence


def without_the_stores_fence(engine, patch):
    store = engine.connector_worker._store
    patch.setattr(engine.connector_worker, "_store", lambda stores, after: store(stores, None))


def without_the_stores_hold(engine, patch):
    side = engine.scheduler.connector._scheduler
    begin = side._begin

    def begin_and_let_go(store):
        has_begun = begin(store)
        held = side._held_blocks[side._jobs.serial]
        side._blocks.free_blocks(held)
        held.clear()
        return has_begun

    patch.setattr(side, "_begin", begin_and_let_go)


def without_the_checkpoints_hold(engine, patch):
    checkpoints = engine.scheduler.connector._scheduler._checkpoints
    hold = checkpoints._hold

    def hold_and_let_go(*arguments):
        if checkpoint := hold(*arguments):
            checkpoints._release([checkpoint])
            checkpoint.blocks.clear()
        return checkpoint

    patch.setattr(checkpoints, "_hold", hold_and_let_go)


def without_the_loads_fence(engine, patch):
    """That after a block has been cleared stays."""
    patch.setattr(engine.connector_worker, "_fences_loads", False)


def without_any_fence_before_a_load(engine, patch):
    start = engine.connector_worker._start_load
    patch.setattr(engine.connector_worker, "_start_load", lambda load, after: start(load, None))


def without_clearing(engine, patch):
    patch.setattr(engine.connector_worker._cache, "clear", lambda group, block_id: None)


def without_vllms_hold_on_a_running_steps_blocks(engine, patch):
    patch.setattr(engine.scheduler, "_request_blocks_can_be_freed", lambda request: True)


def without_waiting_for_a_load(engine, patch):
    side = engine.connector_worker
    start = side._start_load

    def start_and_report(load, after):
        start(load, after)
        side._loads.popitem()
        ended = Future()
        side._loads[ended] = load
        ended.set_result(len(load.slices))

    patch.setattr(side, "_start_load", start_and_report)


def without_reporting_a_failed_load(engine, patch):
    load = engine.connector_worker._mover.load
    patch.setattr(engine.connector_worker._mover, "load", lambda keys, *rest: max(load(keys, *rest), len(keys)))


GUARDS = {
    "dense": [
        without_the_stores_fence,
        without_the_stores_hold,
        without_waiting_for_a_load,
        without_reporting_a_failed_load,
        without_vllms_hold_on_a_running_steps_blocks,
    ],
    "drafts": [without_the_loads_fence],
    "windows": [without_the_stores_hold, without_reporting_a_failed_load],
    "hybrid": [without_the_stores_fence, without_the_checkpoints_hold],
    LARGE_BLOCKS: [without_clearing, without_any_fence_before_a_load],
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("engine", "take_out"), [(name, each) for name, some in GUARDS.items() for each in some], indirect=["engine"]
)
def test_these_histories_would_notice_a_missing_fence_or_hold(engine, take_out, monkeypatch):
    take_out(engine, monkeypatch)
    assert any(faults_in_history(engine, seed) for seed in range(300))
