"""What a real Prometheus makes of /metrics, the dashboard and the alerts; and what the logs hold."""

import json
import re
import subprocess
from contextlib import suppress

import httpx
import pytest
import yaml
from chart import K8S
from live_cluster import new_tokens
from programs import program
from prometheus_client.parser import text_string_to_metric_families
from waiting import until

from memplane.cluster.client import Call, MemplaneError
from memplane.cluster.launch.preflight import free_port

pytestmark = pytest.mark.nodes
ALERTS = K8S / "monitoring/alerts.yaml"
PANELS = json.loads((K8S / "monitoring/dashboard.json").read_text())["panels"]


def samples(cluster):
    families = text_string_to_metric_families(cluster.http.get("/metrics").raise_for_status().text)
    return [sample for family in families for sample in family.samples]


def total(found, name, **labels):
    return sum(
        each.value for each in found if each.name == f"memplane_{name}" and labels.items() <= each.labels.items()
    )


def test_the_counts_of_every_ingress_and_worker_follow_what_was_done(cluster, app, admin):
    (first, second), before = cluster.replicas("tiny"), samples(cluster)
    cluster.complete(first, prompt := new_tokens(200))
    cluster.complete(second, prompt)
    for _ in range(4):
        cluster.complete(second, prompt)
    waiting = app.workflows.submit(
        "order", actions=[Call(tool="shop.pay"), Call(tool="shop.note", arguments={"text": "a"})]
    )
    app.workflows.wait(waiting.id)
    old = admin.capsules.add("Old.")
    admin.capsules.correct(old.id, "New.")
    with pytest.raises(MemplaneError, match="version 2"):
        admin.capsules.add("Derived.", depends_on=[old.ref])
    after = samples(cluster)

    def grown(name, **labels):
        return total(after, name, **labels) - total(before, name, **labels)

    assert grown("requests_total", status="200") == grown("time_to_first_token_seconds_count") == 6
    assert grown("inter_token_seconds_count") == 6 and grown("inter_token_seconds_sum") > 0
    assert (grown("prompt_tokens_total"), grown("attainable_tokens_total")) == (1200, 5 * 192)
    assert [grown("reused_tokens_total", tier=tier) for tier in ("remote", "engine")] == [192, 4 * 192]
    assert [grown("misses_total", cause=cause) for cause in ("not_cached", "end_of_prompt")] == [1, 5]
    assert grown("transfer_bytes_total", transport="tcp") == 3 << 20
    assert grown("denials_total", by="oracle") == grown("stale_memory_blocked_total") == grown("approvals_waiting") == 1
    app.workflows.cancel(waiting.id)


def test_a_full_tier_counts_its_evictions_and_what_it_wrote_to_disk(cluster):
    replica, before = cluster.replicas("tiny")[0], samples(cluster)
    for _ in range(7):
        cluster.complete(replica, new_tokens(2000), 1)
    after, node = samples(cluster), replica["node"][:8]
    for name, tier in (("evictions_total", "dram"), ("disk_written_bytes_total", "disk-0")):
        assert total(after, name, node=node, tier=tier) > total(before, name, node=node, tier=tier)
    assert 0 < total(after, "tier_fragmented_bytes", node=node, tier="dram") < 1 << 20


def test_prometheus_takes_the_alerts_and_every_query_names_series_that_exist(cluster, tmp_path):
    job = {"job_name": "memplane", "authorization": {"credentials": cluster.key}, "scrape_interval": "2s"}
    job["static_configs"] = [{"targets": [cluster.url.removeprefix("http://")]}]
    (tmp_path / "prometheus.yml").write_text(json.dumps({"rule_files": [str(ALERTS)], "scrape_configs": [job]}))
    address = f"127.0.0.1:{free_port()}"
    server = subprocess.Popen([program("prometheus"), f"--web.listen-address={address}"], cwd=tmp_path)

    def get(path, **query):
        return (
            httpx.get(f"http://{address}/api/v1/{path}", params=query, trust_env=False)
            .raise_for_status()
            .json()["data"]
        )

    def has_scraped_twice():
        assert server.poll() is None
        with suppress(httpx.HTTPError):
            return get("query", query="rate(memplane_requests_total[1m])")["result"]

    try:
        until(has_scraped_twice, 120, 0.5)
        rules = yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]
        assert len(get("rules")["groups"][0]["rules"]) == len(rules)
        shown = [target["expr"].replace("$__rate_interval", "1m") for panel in PANELS for target in panel["targets"]]
        assert [query for query in shown if not get("query", query=query)["result"]] == []
        for query in [*shown, *(rule["expr"] for rule in rules)]:
            grouped = set(re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", query))))
            for selector in re.findall(r"memplane_\w+(?:\{.*?\})?", query):
                found = get("query", query=selector)["result"]
                assert found, selector
                assert grouped <= found[0]["metric"].keys() or "/" in query, query
    finally:
        server.terminate()
        server.wait()


def test_the_logs_name_each_request_and_hold_no_prompt_and_no_key(cluster, app):
    secret, chat = "zebra-quartz-confidence", "/v1/chat/completions"
    messages = [{"role": "user", "content": secret}]
    bodies = [{"messages": messages, "max_tokens": 2}, {"messages": messages, "temperature": -1}, {"messages": secret}]
    bodies += [{"messages": [{"role": "user", "content": [{"type": secret}]}]}, {"messages": messages * 999}]
    for index, body in enumerate(bodies):
        assert cluster.http.post(chat, json=body, headers={"x-request-id": f"logged-{index}"}).status_code < 500
    assert cluster.http.get("/v1/models", headers={"x-api-key": secret}).status_code == 401
    app.workflows.wait(app.workflows.submit("answer", secret).id)
    app.capsules.add(secret, subject="logged")
    logs = until(lambda: "logged-4" in (logs := cluster.logs()) and logs, 60, 2)
    (line,) = [json.loads(line) for line in logs.splitlines() if line.startswith('{"time') and '"logged-0"' in line]
    assert (line["message"], line["status"]) == (f"POST {chat}", 200)
    assert [line for line in logs.splitlines() if secret in line or "key-of-the" in line] == []
