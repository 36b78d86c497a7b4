"""The shared tier under real shards: in a folder, and in a real S3 server."""

import os
import shutil
import signal
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest
from programs import program
from shared_fleet import Fleet, Node
from stepped_pool import CHUNK, chain
from waiting import until

from memplane.benchmarks.fleet.s3_server import s3_server
from memplane.kvpool.config import PoolConfig
from memplane.kvpool.index.keys import checkpoint_keys, part_keys
from memplane.kvpool.messages import UNSHARED_TENANT
from memplane.kvpool.shared import circuit_breaker, coordinator, coordinator_loop, reader
from memplane.kvpool.shared.store import SegmentStore
from memplane.kvpool.standalone import StandaloneShard
from memplane.storage.database import open_database

pytestmark = pytest.mark.slow
SYSTEM = chain("system", 3)
SECRET, OTHER = chain("secret", 5, SYSTEM), chain("other", 4, SYSTEM)
MIB = 1 << 20
in_folder = pytest.mark.parametrize("section", ["folder"], indirect=True)
in_s3 = pytest.mark.parametrize("section", ["s3"], indirect=True)
in_both = pytest.mark.parametrize("section", ["folder", "s3"], indirect=True)


@pytest.fixture(scope="module", autouse=True)
def starting_s3(tmp_path_factory):
    """It takes 20 s, so it starts beside the tests that use a folder."""
    with ExitStack() as stack, ThreadPoolExecutor(1) as thread:
        yield shutil.which("weed") and thread.submit(stack.enter_context, s3_server(tmp_path_factory.mktemp("s3")))


@pytest.fixture
def s3(starting_s3):
    program("weed")
    return starting_s3.result()


@pytest.fixture
def section(request, tmp_path):
    if request.param == "s3":
        return request.getfixturevalue("s3").section(uuid.uuid4().hex, "1GiB")
    return {"url": str(tmp_path / "shared"), "capacity": "1GiB"}


@pytest.fixture
def fleet(tmp_path, section, monkeypatch):
    monkeypatch.setattr(circuit_breaker, "RETRY_S", 0.05)
    monkeypatch.setattr(circuit_breaker, "LATE_WRITE_S", 0.05)
    with Fleet(tmp_path, section, open_database(tmp_path / "memplane.db")) as fleet:
        yield fleet


def hold_back(monkeypatch, method):
    """The store's calls of that name wait until the event is set."""
    gate, real = threading.Event(), getattr(SegmentStore, method)
    monkeypatch.setattr(SegmentStore, method, lambda *arguments: gate.wait(30) and real(*arguments))
    return gate


@in_folder
def test_a_prompt_is_written_without_a_flush_and_other_nodes_learn_of_it(fleet, monkeypatch):
    monkeypatch.setattr("memplane.kvpool.shared.writer.IDLE_S", 0.05)
    first, second = fleet.add(), fleet.add()
    first.put(SECRET, step=2)
    until(lambda: fleet.sweep() or second.offered(SECRET) == 8)


@in_folder
def test_checkpoints_and_parts_are_found_and_purged_with_their_chunk(fleet):
    whole = [*SECRET[:6], *checkpoint_keys(SECRET[5], 2)]
    fleet.add().save(whole, SECRET, part_keys(whole, 1))
    second = fleet.add()
    for part in (0, 1):
        assert list(second.server.checkpoints(part_keys(SECRET, part)).shared_ends) == [6]
        assert second.get(part_keys(whole, part)) == 8
    fleet.purge([SECRET[5], part_keys(SECRET, 1)[5]])
    fleet.sweep()
    assert fleet.stored_keys() == {*SECRET[:5], *part_keys(SECRET[:5], 1)}


@in_folder
@pytest.mark.parametrize("has_disk", [False, True])
def test_a_prompt_longer_than_dram_is_written_and_read_whole(fleet, tmp_path, has_disk, monkeypatch):
    monkeypatch.setattr("memplane.kvpool.mover.WAIT_FOR_WRITER_S", 10)  # A busy machine is no fault here.
    keys = chain("long", 80)
    first = fleet.add(MIB // 2, disks=[{"path": tmp_path / "disk", "capacity": "128MiB"}] * has_disk)
    first.put(keys, step=24)
    assert first.server.flush() == 0
    second = fleet.add(MIB // 2)
    assert second.get(keys) == 80 and fleet.stored_bytes() < 41 * MIB
    second.put(longer := chain("reply", 5, keys))  # An engine offers back what it has loaded.
    assert second.server.flush() == 0
    assert fleet.add(MIB // 2).get(longer) == 85 and fleet.stored_bytes() < 44 * MIB


@in_folder
def test_an_erased_session_leaves_what_others_continue_and_may_be_sent_again(fleet):
    node = fleet.add()
    node.save(SECRET, OTHER)
    fleet.purge(branches=[SECRET[:6]])
    fleet.sweep()
    assert fleet.stored_keys() == set(OTHER)
    node.save(SECRET)
    assert fleet.add().get(SECRET) == 8


@in_folder
def test_an_erasure_waits_for_a_write_in_flight(fleet, monkeypatch):
    node, gate = fleet.add(), hold_back(monkeypatch, "write")
    node.put(SECRET)
    flushing = threading.Thread(target=node.server.flush)
    flushing.start()
    until(lambda: node.server.shared.writer.is_uploading)
    number = fleet.purge([SECRET[3]])
    fleet.sweep()
    assert fleet.log.nodes_behind(number) == {"shared"}
    gate.set()
    flushing.join()
    assert node.offered(SECRET) == 3
    fleet.sweep()
    assert fleet.stored_keys() == set(SYSTEM) and not fleet.log.nodes_behind(number)


@in_folder
@pytest.mark.parametrize("is_log_trimmed", [False, True])
def test_what_a_lost_node_writes_after_a_purge_is_never_served(fleet, is_log_trimmed):
    lost = fleet.add()
    lost.put(SECRET)
    fleet.lose(lost)
    number = fleet.purge([SECRET[3]])
    fleet.sweep()
    if is_log_trimmed:
        assert fleet.log.trim(number) == number
    assert lost.server.flush() == 0
    fleet.restart_coordinator()
    assert fleet.add().offered(SECRET) == len(fleet.stored_keys()) == (0 if is_log_trimmed else 3)


@in_folder
def test_what_a_purge_has_spared_outlasts_the_log_and_the_coordinator(fleet):
    fleet.add().save(SECRET)
    number = fleet.purge([SECRET[3]])
    fleet.sweep()
    assert fleet.log.trim(number) == number
    fleet.restart_coordinator()
    assert fleet.add().get(SECRET) == 3


@in_folder
def test_a_missing_mount_confirms_no_erasure(fleet, tmp_path):
    fleet.add().save(SECRET)
    (tmp_path / "shared").rename(tmp_path / "away")
    number = fleet.purge([SECRET[3]])
    fleet.sweep()
    assert fleet.log.nodes_behind(number) == {"shared"}
    (tmp_path / "shared").rename(tmp_path / "mount point")
    (tmp_path / "away").rename(tmp_path / "shared")
    fleet.restart_coordinator()
    fleet.sweep()
    assert fleet.stored_keys() == set(SYSTEM) and not fleet.log.nodes_behind(number)


@in_folder
def test_a_node_that_loses_its_mount_has_nothing_deleted(fleet, tmp_path):
    fleet.add().save(SECRET)
    second = fleet.add()
    (tmp_path / "shared").rename(tmp_path / "away")
    assert second.get(SECRET) == 0
    (tmp_path / "away").rename(tmp_path / "shared")
    fleet.sweep()
    assert fleet.stored_keys() == set(SECRET)
    until(lambda: second.get(SECRET) == 8)


@in_folder
def test_a_sweep_that_hangs_is_shown_as_a_fault(fleet, monkeypatch):
    node = fleet.add()
    monkeypatch.setattr(coordinator_loop, "SLOW_SWEEP_S", 0.05)
    gate = hold_back(monkeypatch, "identify")
    fleet.purge()
    with ThreadPoolExecutor(1) as thread:
        seen = thread.submit(until, lambda: node.view["fault"] == "it is too slow")
        seen.add_done_callback(lambda _: gate.set())
        fleet.sweep()
    assert (seen.exception(), fleet.rounds.fault, node.view["fault"]) == (None, None, None)


@in_folder
def test_a_check_leaves_no_copy_of_its_own_and_none_of_a_faulty_chunk(fleet):
    node = fleet.add()
    node.put(chain("reference", 4), tenant=UNSHARED_TENANT)
    for keys in (SYSTEM, SECRET, chain("turn", 2, SECRET), OTHER):
        node.save(keys)
    fleet.sweep()
    node.server.drop(SECRET[4], "dram")
    assert node.offered(SECRET) == 4
    fleet.sweep()
    assert fleet.stored_keys() == set(OTHER)


@in_folder
def test_a_cluster_with_another_database_starts_warm_and_each_erases_from_the_one_store(fleet, tmp_path, section):
    fleet.add().save(SECRET, OTHER)
    with Fleet(tmp_path, section, open_database(tmp_path / "other.db")) as other:
        for _ in range(3):  # Its numbers mean nothing to the first.
            other.purge(chain("unrelated", 1))
        node = other.add()
        assert node.get(SECRET) == 8
        node.save(chain("turn", 3, SECRET))
        fleet.purge([SECRET[3]])
        fleet.sweep()
        assert fleet.stored_keys() == set(OTHER)
        other.purge([OTHER[5]])
        other.sweep()
        assert fleet.stored_keys() == set(OTHER[:5])


@in_folder
def test_all_nodes_together_stay_under_the_cap_and_what_is_in_use_stays(tmp_path, section):
    with Fleet(tmp_path, section | {"capacity": "16MiB"}, open_database(tmp_path / "memplane.db")) as fleet:
        nodes, favourite = [fleet.add(), fleet.add()], chain("favourite", 10, SYSTEM)
        nodes[0].save(favourite)
        for turn in range(6):
            for index, node in enumerate(nodes):
                node.put(chain((turn, index), 40, SYSTEM))
                until(lambda node=node: node.server.shared.writer.advance(1e18) or not node.view["pending_writes"])
                assert fleet.stored_bytes() <= 16 * MIB
            nodes[0].offered(favourite)
            fleet.sweep()
        assert sum(node.view["bytes_written"] for node in nodes) > 30 * MIB
        new = fleet.add()
        assert (new.get(favourite), new.get(chain((0, 0), 40, SYSTEM))) == (13, 3)


@in_folder
def test_a_tenant_at_its_quota_loses_only_its_own_and_one_with_none_writes_nothing(tmp_path, section):
    quotas = {"noisy": {"shared": "2MiB"}, "private": {"shared": 0}}
    with Fleet(tmp_path, section, open_database(tmp_path / "memplane.db"), quotas) as fleet:
        node = fleet.add()
        node.save(SECRET)
        node.put(chain("private", 5), tenant="private")
        for turn in range(3):
            node.put(chain(turn, 20), tenant="noisy")
            assert node.server.flush() == 0 and chain("private", 1)[0] not in fleet.stored_keys()
            node.server.drop(chain(turn, 1)[0])
            fleet.sweep()
        assert fleet.stored_keys() == {*SECRET, *chain(2, 20)}


@in_folder
@pytest.mark.parametrize(("damage", "num_sound"), [("flip", 4), ("cut", 4), ("remove", 0)])
def test_a_damaged_segment_ends_the_load_there_and_is_written_again(fleet, tmp_path, damage, num_sound):
    fleet.add().save(SECRET)
    second = fleet.add()
    (path,) = (tmp_path / "shared/segments").iterdir()
    with path.open("r+b") as file:
        file.seek(4 * CHUNK + 9999)
        file.write(b"???") if damage == "flip" else file.truncate()
    if damage == "remove":
        path.unlink()
    assert second.get(SECRET) == num_sound and second.view["failed_reads"] == 1 and second.view["up"]
    second.save(SECRET)
    assert fleet.add().get(SECRET) == 8 and not path.exists()


@in_folder
def test_a_start_reads_the_snapshot_and_an_erasure_takes_what_cannot_be_read(fleet, tmp_path, monkeypatch):
    monkeypatch.setattr(coordinator, "SNAPSHOT_PERIOD_S", 0)
    fleet.add().save(SECRET)
    fleet.sweep()
    headers, real = [], SegmentStore.read_header
    monkeypatch.setattr(SegmentStore, "read_header", lambda store, name: headers.append(name) or real(store, name))
    torn, foreign = (tmp_path / "shared/segments" / name for name in ("0" * 24, "notes.txt"))
    torn.write_bytes(b"half"), foreign.write_bytes(b"mine")
    fleet.restart_coordinator()
    assert fleet.add().get(SECRET) == 8 and headers == [torn.name] and torn.exists()
    (tmp_path / "shared/catalogue").write_bytes(b"damaged")
    fleet.restart_coordinator()
    fleet.purge()
    assert fleet.add().get(SECRET) == 8 and not torn.exists() and foreign.exists()


@in_folder
def test_a_store_of_a_newer_version_is_left_alone(fleet, tmp_path):
    (tmp_path / "shared").mkdir()
    (marker := tmp_path / f"shared/identity-2-{'0' * 24}").touch()
    node = fleet.add()
    node.put(SECRET)
    assert "newer memplane" in node.view["fault"] and node.server.flush() == 8
    assert list(marker.parent.iterdir()) == [marker]


@in_folder
def test_a_read_that_hangs_costs_a_miss_and_frees_its_slots(fleet, monkeypatch):
    monkeypatch.setattr(reader, "STALL_S", 0.1)
    fleet.add().save(SECRET)
    second = fleet.add()
    gates = hold_back(monkeypatch, "read"), hold_back(monkeypatch, "check")
    assert (second.get(SECRET), second.offered(SECRET), second.view["fault"]) == (0, 0, "it is too slow")
    assert second.server.describe()["tiers"][0]["bytes"] == 0
    for gate in gates:
        gate.set()
    until(lambda: second.view["up"])
    assert second.get(SECRET) == 8


@in_folder
def test_a_shard_with_no_cluster_keeps_the_tier_itself(tmp_path, section):
    for is_first in (True, False):
        with StandaloneShard(PoolConfig(dram="16MiB", shared=section), tmp_path) as shard:
            node = Node(shard, CHUNK)
            until(lambda node=node: node.view["up"])
            assert node.get(SECRET) == (0 if is_first else 8)
            node.save(SECRET)
            node.mover.link.close()
    assert Path(section["url"], "segments").stat().st_mode & 0o077 == 0


@in_both
def test_a_new_node_reads_what_a_lost_one_wrote_and_writes_only_what_is_new(fleet):
    first = fleet.add()
    first.save(SECRET, OTHER)
    fleet.lose(first)
    fleet.restart_coordinator()
    second = fleet.add()
    assert [second.get(keys) for keys in (SECRET, OTHER, chain("fork", 2, SECRET[:6]), chain("new", 2))] == [8, 7, 6, 0]
    second.save(chain("more", 2, SECRET))
    assert second.view["bytes_read"] == 12 * CHUNK and 2 * CHUNK < second.view["bytes_written"] < 3 * CHUNK
    assert len(fleet.store.list_segments()) == 3


@in_both
def test_a_purge_takes_descendants_written_by_a_lost_node_and_spares_the_rest(fleet):
    first = fleet.add()
    first.save(SECRET)
    first.save(OTHER, chain("turn", 3, SECRET))
    fleet.lose(first)
    second = fleet.add()
    number = fleet.purge([SECRET[4]])
    assert second.offered(SECRET) == 4 and fleet.log.nodes_behind(number) == {"shared"}
    fleet.sweep()
    assert fleet.stored_keys() == {*SECRET[:4], *OTHER} and not fleet.log.nodes_behind(number)
    assert (second.get(SECRET), second.get(OTHER)) == (4, 7)


@in_s3
def test_while_the_server_is_frozen_nodes_serve_and_an_erasure_stays_pending(fleet, s3, monkeypatch):
    monkeypatch.setattr("memplane.kvpool.shared.store.SILENCE_S", 1)
    monkeypatch.setattr("memplane.kvpool.shared.flush.STALL_S", 1)
    monkeypatch.setattr(reader, "STALL_S", 0.3)
    fleet.restart_coordinator()
    first = fleet.add()
    first.save(SECRET)
    second = fleet.add()
    os.kill(s3.pid, signal.SIGSTOP)
    try:
        assert second.get(SECRET) == 0 and not second.view["up"]
        first.put(OTHER)
        flushing = threading.Thread(target=first.server.flush)
        flushing.start()
        until(lambda: first.server.shared.writer.is_uploading)
        assert first.get(OTHER) == 7
        number = fleet.purge([SECRET[3], OTHER[5]])
        fleet.sweep()
        flushing.join()
        assert fleet.rounds.fault and fleet.log.nodes_behind(number) == {"shared"}
    finally:
        os.kill(s3.pid, signal.SIGCONT)
    monkeypatch.undo()
    until(lambda: fleet.sweep() or not fleet.log.nodes_behind(number))
    assert first.server.flush() == 0 and fleet.stored_keys() == set(OTHER[:5])
    until(lambda: fleet.sweep() or second.get(OTHER) == 5)


@in_s3
def test_wrong_credentials_are_reported_and_never_shown(fleet, s3, monkeypatch, caplog):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "mistyped-secret")
    node = fleet.add()
    shown = str(node.server.describe()) + caplog.text
    assert node.view["fault"].startswith("S3 answered") and "is not kept" in shown and "Traceback" not in shown
    assert "mistyped-secret" not in shown and s3.variables["AWS_ACCESS_KEY_ID"] not in shown
