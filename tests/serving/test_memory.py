"""Capsules on real engines, with the real embedding model."""

import json
import time
import uuid

import pyarrow.parquet as pq
import pytest
from capsule_calls import FILLER, add, ask, cached, post
from live_cluster import new_tokens, reused
from pdfs import save_pdf
from waiting import until


@pytest.fixture
def subject():
    return uuid.uuid4().hex


@pytest.mark.slow
def test_a_correction_reaches_the_summary_both_engines_and_every_tier_and_spares_the_rest(cluster, subject):
    first, second = cluster.replicas("small")
    hours, fact = add(cluster, subject, FILLER), add(cluster, subject, f"The door code is 4711. {FILLER}")
    summary = add(cluster, subject, depends_on=[add(cluster, subject, "The key is red.", depends_on=[fact])])
    old, _ = ask(cluster, first, subject, hours, fact)
    _, account = ask(cluster, second, subject, fact, hours)
    assert account["capsules"] == [{"id": hours, "version": 1}, {"id": fact, "version": 1}]
    assert reused(account).keys() == {"dram"} and account["miss"]["cause"] == "end_of_prompt"
    post(cluster, "/v1/cluster/flush")

    receipt = post(cluster, f"/v1/capsules/{fact}/correct", text=f"The door code is 9000. {FILLER}")

    assert summary in receipt["stale"] and receipt["chunks_purged"] >= 4 and receipt["pending_nodes"] == []
    for replica in (first, second):  # Only the first capsule is left of the old prompt.
        assert 128 <= sum(cached(cluster, replica, old).values()) <= 176 < len(old) - 128
    stale = cluster.http.post(
        "/v1/completions", json={"prompt": "x", "subject": subject, "memplane": {"capsules": [summary]}}
    )
    assert stale.status_code == 409 and "stale" in stale.text

    def is_warm():
        return any(
            each["capsules"][-1:] == [{"id": fact, "version": 2}]
            for each in cluster.http.get("/v1/requests").json()["data"]
        )

    until(is_warm, 60, 0.2)
    assert sum(ask(cluster, second, subject, hours, fact)[1]["reused"].values()) >= 256

    post(cluster, f"/v1/capsules/{receipt['stale'][0]}/correct", text="The key is blue.")
    rebuilt = until(
        lambda: (found := cluster.http.get(f"/v1/capsules/{summary}").json())["status"] == "valid" and found, 120, 0.2
    )
    assert rebuilt["version"] == 2 and rebuilt["based_on"] == [{"id": receipt["stale"][0], "version": 2}]


def test_each_question_that_shares_a_chunk_with_the_capsule_is_purged(cluster, subject):
    (replica,), fact = cluster.replicas("tiny"), add(cluster, subject, "The code is 4711.")
    prompts = [ask(cluster, replica, subject, fact, question=f"{word} {FILLER}")[0] for word in ("One", "Two", "One")]
    assert post(cluster, f"/v1/capsules/{fact}/expire")["pending_nodes"] == []
    assert all(cached(cluster, replica, tokens)["dram"] == 0 for tokens in prompts[:2])


@pytest.mark.parametrize("model", ["tiny", "windowed"])
def test_a_request_that_runs_through_a_correction_leaves_nothing(cluster, subject, model):
    (replica,), fact = cluster.replicas(model), add(cluster, subject, FILLER)
    body = {
        "model": model,
        "prompt": "Go on.",
        "max_tokens": 150,
        "ignore_eos": True,
        "stream": True,
        "return_token_ids": True,
    }
    with cluster.http.stream(
        "POST", "/v1/completions", json=body | {"subject": subject, "memplane": {"capsules": [fact]}}
    ) as reply:
        lines = reply.iter_lines()
        prompt = json.loads(next(lines).removeprefix("data: "))["choices"][0]["prompt_token_ids"]
        assert post(cluster, f"/v1/capsules/{fact}/expire")["pending_nodes"] == []
        assert "data: [DONE]" in list(lines)
    assert sum(cached(cluster, replica, prompt).values()) <= 32


def test_every_protocol_takes_capsules_and_shares_their_kv(cluster, subject, gpt, claude):
    add(cluster, subject, "The van needs new tyres.")
    pet = add(cluster, subject, f"Her dog is allergic to chicken. {FILLER}")
    extra = {"model": "small", "extra_body": {"memplane": {"subject": subject, "recall": {"limit": 1}}}}
    question = [{"role": "user", "content": "What food upsets my dog?"}]
    replies = [
        gpt.chat.completions.create(
            messages=[{"role": "system", "content": "Be brief."}, *question], max_tokens=1, **extra
        ),
        gpt.responses.create(input=question, max_output_tokens=1, **extra),
        claude.messages.create(messages=question, system=[{"type": "text", "text": "Be kind."}], max_tokens=1, **extra),
    ]
    assert all(reply.memplane["capsules"] == [{"id": pet, "version": 1}] for reply in replies)
    assert all(sum(reply.memplane["reused"].values()) >= 128 for reply in replies[1:])
    for key, own in (("acme-app", "other"), ("globex-admin", subject)):
        body = {"prompt": "x", "subject": own, "memplane": {"capsules": [pet]}}
        assert cluster.http.post("/v1/completions", json=body, headers={"x-api-key": key}).status_code == 404


def test_a_related_capsule_is_brought_from_disk_before_it_is_asked_for(cluster, subject):
    (replica,) = cluster.replicas("tiny")
    bees, hives = (
        add(cluster, subject, f"{text} " * 20) for text in ("Bees make honey in hives.", "Hives hold bees and honey.")
    )
    for _ in range(2):  # By the second's end, the first has been stored.
        ask(cluster, replica, subject, hives)
    post(cluster, "/v1/cluster/flush")
    before = cluster.kill_shard()["prefetch"]
    for _ in range(8):  # Out of the engine too.
        cluster.complete(replica, new_tokens(2000), 1)
    post(cluster, "/v1/cluster/flush")  # A guess does not wait for DRAM to write out its backlog.

    def is_guessed():
        ask(cluster, replica, subject, bees)
        time.sleep(0.5)
        return cluster.shard()["prefetch"]["waiting_bytes"] > before["waiting_bytes"]

    until(is_guessed, 30)
    time.sleep(0.2)
    assert reused(ask(cluster, replica, subject, hives)[1])["dram"] >= 96
    assert cluster.shard()["prefetch"]["used_chunks"] > before["used_chunks"]


@pytest.mark.slow
def test_files_are_added_searched_corrected_exported_and_imported_from_the_command_line(cluster, subject, tmp_path):
    def memory(*words):
        done = cluster.command("memory", *map(str, words))
        assert done.returncode == 0, done.stderr
        return done.stdout

    (tmp_path / "rules.md").write_text("# Rules\n\nParcels leave on Mondays.\n\n# Returns\n\nReturns are free.\n")
    save_pdf(tmp_path / "fees.pdf", "A refund takes nine days.")
    assert "passages 2 added" in memory("add", tmp_path, "--subject", subject)
    (tmp_path / "rules.md").write_text("# Rules\n\nParcels leave on Fridays.\n\n# Returns\n\nReturns are free.\n")
    assert "0 added, 1 corrected, 0 removed, 1 unchanged" in memory("add", tmp_path, "--subject", subject)
    best = memory("search", "when do I get my money back?", "--subject", subject, "--limit", 1).splitlines()[2]
    assert "refund takes" in best and str(tmp_path)[:10] in best
    capsule_id = best.split()[0]
    assert "version 2" in memory("correct", capsule_id, "A refund takes two days.")

    memory("export", tmp_path / "all.parquet")
    rows = pq.read_table(tmp_path / "all.parquet", filters=[("subject", "=", subject)])
    pq.write_table(rows, tmp_path / "own.parquet")
    post(cluster, "/v1/erasures", subject=subject)
    assert "Added 5 capsules" in memory("import", tmp_path / "own.parquet")
    versions = cluster.http.get(f"/v1/capsules/{capsule_id}/versions").json()["data"]
    assert [each["text"] for each in versions] == ["A refund takes nine days.", "A refund takes two days."]

    assert memory("list", "--subject", subject).count(" document ") >= 2
    assert "is completed" in memory("forget", tmp_path / "fees.pdf", "--subject", subject)
    documents = cluster.http.get("/v1/capsules", params={"subject": subject, "kind": "document"}).json()["data"]
    assert [each["text"] for each in documents if each["subject"]] == [str(tmp_path / "rules.md")]
    assert [cluster.http.get(f"/v1/capsules?{each}").status_code for each in ("kind=file", "colour=red")] == [400] * 2
