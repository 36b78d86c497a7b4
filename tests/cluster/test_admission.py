"""Admission in front of a real router, whose replicas are only heartbeats."""

import asyncio
import math
import time

import pytest
from live_cluster import TENANTS
from prometheus_client import REGISTRY
from stepped_pool import chain

from memplane.cluster.config.schema import Config
from memplane.cluster.routing.admission import Admission
from memplane.cluster.routing.capacity import estimate_capacity
from memplane.cluster.routing.router import Prompt, Router
from memplane.engine.channel.messages import Heartbeat, ReplicaInfo
from memplane.engine.reuse import CacheShape
from memplane.kvpool.events.journal import Change, ShardEvents
from memplane.kvpool.events.view import PrefixIndex
from memplane.kvpool.messages import ReadSpeeds

pytestmark = pytest.mark.anyio
CACHE = CacheShape(root="00", chunk_tokens=256, chunk_bytes=16 << 20, capacity_tokens=256 * 50)
TINY = Prompt(1, lambda info: [])


def configure(**sections):
    return Config.model_validate({"models": [{"name": "m"}], "pool": {"dram": "16MiB"}} | sections)


def router_of(names, slots=8, view=None):
    router = Router(view or PrefixIndex(), {})
    for name in names:
        router.update(name, Heartbeat(ReplicaInfo(name.upper(), CACHE, {}, slots, 0.05), 1000), time.monotonic())
    return router


def prompt_of(name, num_chunks):
    return Prompt(256 * num_chunks, lambda info: chain(name, num_chunks))


@pytest.mark.parametrize(("tenants", "num_admitted"), [({}, 16), (TENANTS, 14)])
async def test_one_of_several_tenants_leaves_an_eighth_of_the_slots_to_the_others(tenants, num_admitted):
    admission = Admission(router_of("ab"), configure(tenants=tenants))
    flood = [asyncio.create_task(admission.route("noisy", TINY, number)) for number in range(30)]
    await asyncio.sleep(0)
    other = asyncio.create_task(admission.route("quiet", TINY, "request"))
    await asyncio.sleep(0.01)
    assert (sum(task.done() for task in flood), other.done()) == (num_admitted, bool(tenants))
    for task in [*flood, other]:
        task.cancel()


async def test_one_of_several_tenants_cannot_queue_more_than_its_share_for_a_full_cache():
    view = PrefixIndex()
    view.apply("A", ShardEvents("", 0, None, [Change(0, [key for n in range(20) for key in chain(n, 24)], [])]))
    admission = Admission(router_of("a", 32, view), configure(tenants=TENANTS))
    flood = [asyncio.create_task(admission.route("noisy", prompt_of(n, 24), n)) for n in range(20)]
    other = asyncio.create_task(admission.route("quiet", TINY, "request"))
    await asyncio.sleep(0.01)
    assert (sum(task.done() for task in flood), other.done()) == (4, True)
    for task in flood:
        task.cancel()


async def thrashing(**http):
    """Three conversations of 21 chunks in a cache of 50, one of which has missed. The replica has a request running."""
    router = router_of("a")
    admission = Admission(router, configure(http=http))
    running = await admission.route("acme", TINY, "long reply")
    router.start(running, time.monotonic())
    for num_chunks in (20, 21):
        for name in "xyz":
            route = await admission.route("acme", prompt_of(name, num_chunks), name)
            admission.note_reuse(route, 0)
            admission.end(route)
    return admission, running


async def begin(admission, name, request="request"):
    task = asyncio.create_task(admission.route("acme", prompt_of(name, 22), request))
    await asyncio.sleep(0.001)
    return task


async def test_a_held_turn_is_counted_lets_others_pass_and_goes_once_the_replica_is_idle(monkeypatch):
    monkeypatch.setattr("memplane.cluster.routing.holds.IDLE_MEMORY_S", 0.1)
    admission, running = await thrashing()
    admission.export("held")
    held = await begin(admission, "x")
    for name in ("y", "one-shot"):
        admission.end((await begin(admission, name)).result())
    assert not held.done()
    assert admission.num_waiting == REGISTRY.get_sample_value("memplane_held_conversations", {"model": "held"}) == 1
    admission.end(running)
    await asyncio.wait_for(held, 30)
    assert admission.num_held == 0


async def test_a_held_turn_goes_at_its_deadline_though_nothing_else_happens():
    admission, _ = await thrashing(max_hold_s=0.2)
    held = await begin(admission, "x")
    assert admission.num_held == 1
    await asyncio.wait_for(held, 10)


@pytest.mark.parametrize(("http", "request_"), [({}, None), ({"max_hold_s": 0}, "r"), ({"max_queued": 0}, "r")])
async def test_a_workflow_or_moved_stream_is_never_held_nor_anything_with_no_time_or_place(http, request_):
    admission, _ = await thrashing(**http)
    assert (await begin(admission, "x", request_)).done()


async def test_a_client_that_leaves_while_held_leaves_nothing_behind():
    admission, _ = await thrashing()
    held = await begin(admission, "x")
    held.cancel()
    await asyncio.wait([held])
    assert (admission.num_waiting, admission.num_held, admission._held) == (0, 0, {})


@pytest.mark.parametrize(("disk_bytes_per_s", "num_marks"), [(1e9, 2 * (64 + 256) / 4), (1e6, 2 * 64 / 4)])
async def test_capacity_counts_the_disks_that_are_worth_loading_from_and_is_shared(disk_bytes_per_s, num_marks):
    router = router_of("ab")
    router.speeds |= dict.fromkeys("AB", ReadSpeeds([disk_bytes_per_s]))
    config = configure(pool={"dram": "1GiB", "disks": [{"path": "kv", "capacity": "4GiB"}]}, http={"replicas": 4})
    assert estimate_capacity(router, config).num_marks == num_marks
    assert estimate_capacity(router_of(""), config).num_marks == math.inf
