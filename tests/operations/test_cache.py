"""`memplane cache`, with faults planted in a shard's real slabs and files."""

import os
import re
import sys

import pyarrow as pa
import pytest
from live_cluster import new_tokens, reused
from ray_service import VOLUMES
from tiny_models import BLOCK_BYTES
from waiting import until

pytestmark = pytest.mark.nodes
# The chunks of the newest prompt get: the bytes of its first; zeros; and another prompt's bytes.
PLANT_IN_DRAM = """
import ray, sys
ray.init("auto", namespace="memplane")
def plant(actor):
    dram = actor._host.server.shard.dram
    other, *_, last = sorted(dram.leaves, key=lambda leaf: leaf.visit.used_s)
    chunks = list(last.to_root())[::-1]
    for chunk, content in zip(chunks[1:], [dram.view(chunks[0]), 0, dram.view(other)]):
        dram.view(chunk)[:] = content
ray.get(ray.get_actor("shard-" + sys.argv[1]).__ray_call__.remote(plant))
"""


def verify(cluster, samples=1):
    run = cluster.command("cache", "verify", "--samples", str(samples))
    faults = re.findall(r"^(\w+) +tiny on (\S+) of node (\w+): the block at token (\d+),", run.stdout, re.MULTILINE)
    assert run.returncode == bool(faults), run.stdout + run.stderr
    return run.stdout, {(kind, tier, node, int(token)) for kind, tier, node, token in faults}


def flush(cluster):
    cluster.http.post("/v1/cluster/flush").raise_for_status()


def remembered_by_every_ingress(cluster, replica, prompt):
    """A check draws on the prompts that its own ingress has seen."""
    return [cluster.complete(replica, prompt, 1) for _ in range(12)][-1]


def test_with_no_prompt_to_draw_on_it_makes_one_and_checks_each_tier_of_each_node(cluster):
    output, faults = verify(cluster)
    assert not faults and len(re.findall(r"tiny +\w{8} +(dram|disk-0) +1 +16 +0 ", output)) == 4


def test_it_names_misplaced_lost_and_foreign_blocks_in_dram_and_the_disk_serves_in_their_place(cluster):
    (replica, other), prompt = cluster.replicas("tiny"), new_tokens(330)
    expected, _ = remembered_by_every_ingress(cluster, replica, prompt)
    flush(cluster)
    cluster.ray.nodes[0].run(sys.executable, "-c", PLANT_IN_DRAM, replica["node"])
    output, faults = verify(cluster)
    kinds = {64: "MISPLACED", 96: "MISPLACED", 128: "LOST", 160: "LOST", 192: "FOREIGN", 224: "FOREIGN"}
    assert faults == {(kind, "dram", replica["node"][:8], token) for token, kind in kinds.items()}
    assert re.search(r"at token 96, .* holds the KV of token 32 on", output)
    tokens, account = cluster.complete(other, prompt, 1)
    assert (tokens, reused(account)) == (expected, {"remote": 320})
    assert not verify(cluster)[1]


def test_it_names_them_on_a_disk_and_leaves_nothing_of_its_own_behind(cluster):
    replica, prompt = cluster.replicas("tiny")[0], new_tokens(330)
    flush(cluster)
    remembered_by_every_ingress(cluster, replica, prompt)
    flush(cluster)
    folder = VOLUMES / f"kv-{cluster.node_of(replica['pid']).name}/pool"
    rows = pa.ipc.open_stream((folder / "manifest.arrows").read_bytes()).read_all().to_pylist()
    offsets = list({row["key"]: row["offset"] for row in rows if row["bytes"]}.values())
    with (folder / "chunks-0000.kv").open("r+b") as file:
        first, foreign = (os.pread(file.fileno(), BLOCK_BYTES, offset) for offset in (offsets[-5], offsets[0]))
        for offset, content in zip(offsets[-4:], [first, bytes(BLOCK_BYTES), foreign], strict=False):
            os.pwrite(file.fileno(), content, offset)
        os.fsync(file.fileno())
    before = [shard["tiers"][0]["chunks"] for shard in cluster.http.get("/v1/cluster").json()["shards"]]
    # The other block of each of these chunks is whole, but fails the checksum with it.
    kinds = {64: "MISPLACED", 96: "LOST", 128: "LOST", 160: "LOST", 192: "FOREIGN", 224: "LOST"}
    assert verify(cluster)[1] == {(kind, "disk-0", replica["node"][:8], token) for token, kind in kinds.items()}
    assert [shard["tiers"][0]["chunks"] for shard in cluster.http.get("/v1/cluster").json()["shards"]] == before


def test_the_switch_takes_the_pool_out_of_the_path_and_puts_it_back(cluster, app):
    (first, second), prompt = cluster.replicas("tiny"), new_tokens(200)
    expected, _ = cluster.complete(first, prompt)
    assert cluster.command("cache", "off").returncode == 0
    try:
        assert "out of the path" in cluster.command("status").stdout
        for replica in (first, second):
            tokens, account = cluster.complete(replica, prompt)
            assert (tokens, reused(account), account["miss"]["cause"]) == (expected, {}, "pool_off")
        assert all(reused(cluster.complete(second, prompt)[1]) == {"engine": 192} for _ in range(6))
        session, pin = app.sessions.create().id, {"directives": [{"op": "pin"}]}
        reply = app.sessions.send(session, "Keep this. " * 40, max_tokens=2, memplane=pin)
        assert reply.completion["memplane"]["directives"][0]["kept"] == 0
    finally:
        assert cluster.command("cache", "on").returncode == 0
    assert reused(cluster.complete(second, prompt)[1]) == {"remote": 192}
    until(lambda: all(shard["leases"] == 0 for shard in cluster.http.get("/v1/cluster").json()["shards"]))


@pytest.mark.parametrize(("path", "body"), [("verify", {}), ("pool", {"enabled": False})])
def test_both_need_the_admin_role(cluster, path, body):
    assert (
        cluster.http.post(f"/v1/cluster/{path}", json=body, headers={"x-api-key": "key-of-the-app"}).status_code == 403
    )
