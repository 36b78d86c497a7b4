"""An erasure through every process of a cluster."""

import os
import uuid

import pyarrow as pa
import pytest
from capsule_calls import FILLER, add, ask, cached, post
from notes import files_with
from waiting import until

pytestmark = pytest.mark.slow


def test_erasing_a_subject_leaves_its_marker_in_no_file_and_its_kv_on_no_disk(cluster):
    subject = uuid.uuid4().hex
    marker, replica = f"zanzibar{subject}", cluster.replicas("small")[0]
    fact = add(cluster, subject, f"Her code word is {marker}.")
    post(cluster, f"/v1/capsules/{fact}/correct", text=f"Her new code word is {marker}x.")
    workflow = post(cluster, "/v1/workflows", template="remembering", task=f"Greet {marker}.", subject=subject)
    path = f"/v1/workflows/{workflow['id']}"
    workflow = until(
        lambda: (found := cluster.http.get(path).json())["status"] not in ("queued", "running") and found, 200, 0.2
    )
    assert workflow["capsules"] == [{"id": fact, "version": 2}] and workflow["status"] == "succeeded", workflow
    tokens, _ = ask(cluster, replica, subject, question=f"{marker} {FILLER}")
    post(cluster, "/v1/cluster/flush")
    manifest = pa.ipc.open_stream((cluster.folder / "kv/manifest.arrows").read_bytes()).read_all().to_pylist()
    last = max((row for row in manifest if row["bytes"]), key=lambda row: row["used_s"])

    def stored_bytes():
        with (cluster.folder / f"kv/chunks-{last['file']:04}.kv").open("rb") as file:
            return os.pread(file.fileno(), last["bytes"], last["offset"])

    assert any(stored_bytes()) and files_with(cluster.folder / "state", marker)

    done = cluster.command("memory", "forget", "--subject", subject)

    assert done.returncode == 0 and "is completed" in done.stdout, done.stderr
    assert all(each in done.stdout for each in (fact, workflow["id"], *workflow["remembered"]))
    assert not any(stored_bytes()) and sum(cached(cluster, replica, tokens).values()) == 0
    for folder in ("state", "state/logs/"):
        assert files_with((cluster.folder / folder).resolve(), subject) == []
    assert cluster.http.get(f"/v1/capsules/{fact}").status_code == 404 and cluster.http.get(path).json()["erased"]
    assert cluster.command("audit", "verify").returncode == 0
