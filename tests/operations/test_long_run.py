"""Twenty minutes of every kind of request."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest
from live_cluster import new_tokens
from waiting import until

from memplane.cluster.client import Call, Directive

pytestmark = [pytest.mark.nodes, pytest.mark.soak]
MINUTES, SETTLED_AFTER = 20, 8


def private_memory(cluster):
    """Of each process, in MiB. The slabs are shared, and of fixed size."""
    sizes = {}
    for pid in (pid for node in cluster.ray.nodes for pid in node.pids()):
        with suppress(psutil.NoSuchProcess):
            memory = (process := psutil.Process(pid)).memory_info()
            sizes[pid, " ".join(process.cmdline())[-60:].strip()] = (memory.rss - memory.shared) >> 20
    return sizes


def test_memory_stays_flat_and_no_slot_lease_or_process_is_left(cluster, app, admin):
    prompts, end_s = [new_tokens(random.randrange(100, 900)) for _ in range(150)], time.monotonic() + 60 * MINUTES

    def complete():
        body = {"prompt": random.choice(prompts) + new_tokens(70), "max_tokens": 8}
        cluster.http.post("/v1/completions", json=body).raise_for_status()

    def abandon():
        body = {"prompt": random.choice(prompts), "max_tokens": 500, "ignore_eos": True, "stream": True}
        with cluster.http.stream("POST", "/v1/completions", json=body) as reply:
            next(reply.raise_for_status().iter_lines())

    def converse():
        session = app.sessions.create().id
        for _ in range(2):
            app.sessions.send(session, f"{random.random()} " * 10, max_tokens=4)
        app.sessions.direct(session, Directive(op="pin", ttl_s=5))
        app.sessions.erase(session)

    def correct():
        capsule = admin.capsules.add(f"{random.random()} " * 10).id
        body = {
            "messages": [{"role": "user", "content": "Well?"}],
            "max_tokens": 4,
            "memplane": {"capsules": [capsule]},
        }
        cluster.http.post("/v1/chat/completions", json=body).raise_for_status()
        admin.capsules.correct(capsule, "Otherwise.")

    def act():
        workflow = app.workflows.submit("order", actions=[Call(tool="shop.misbehave", arguments={"how": "well"})])
        assert app.workflows.wait(workflow.id).status == "succeeded"
        cluster.http.get("/metrics").raise_for_status()

    def keep_sending(jobs):
        count = 0
        while time.monotonic() < end_s:
            random.choice(jobs)()
            count += 1
        return count

    with ThreadPoolExecutor(3) as threads:
        mixes = [complete], [complete, abandon], [converse, correct, act]
        clients, history = [threads.submit(keep_sending, jobs) for jobs in mixes], []
        for minute in range(1, MINUTES + 1):
            time.sleep(max(end_s - 60 * (MINUTES - minute) - time.monotonic(), 0))
            history.append(private_memory(cluster))
            print(f"Minute {minute}: {len(history[-1])} processes, {sum(history[-1].values())} MiB", flush=True)
        print("Jobs:", [client.result() for client in clients])

    def is_at_rest(shard):
        dram = shard["tiers"][0]
        held = shard["leases"], shard["pending_writes"], shard["remote"]["quarantined_bytes"], dram["pinned_bytes"]
        return not any(held) and dram["bytes"] == dram["chunks"] << 20

    until(lambda: all(map(is_at_rest, cluster.http.get("/v1/cluster").json()["shards"])), 120, 1)
    assert [replica["running"] for replica in cluster.replicas("tiny")] == [0, 0]
    settled, last = history[SETTLED_AFTER - 1], history[-1]
    print({name: (size, last.get(name)) for name, size in settled.items() if last.get(name) != size})
    assert last.keys() <= settled.keys()
    assert sum(last.values()) < 1.03 * sum(settled.values())
