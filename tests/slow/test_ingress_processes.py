"""`memplane up` with three ingresses, each a process that can really freeze and die."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest
from collector import Collector
from live_cluster import TENANTS, LiveCluster, new_tokens
from waiting import until

pytestmark = [pytest.mark.slow, pytest.mark.soak]
RATE = 6000


def test_records_and_rates_outlast_each_ingress_and_a_stop_is_announced(tmp_path, tiny_model):
    def complete(key, num_tokens=290):
        body = {"model": "tiny", "prompt": new_tokens(num_tokens), "max_tokens": 10, "ignore_eos": True}
        return cluster.http.post("/v1/completions", json=body, headers={"x-api-key": key})

    def listed():
        """A connection may fall to the frozen ingress."""
        try:
            return [each["id"] for each in cluster.http.get("/v1/requests?limit=50", timeout=5).json()["data"]]
        except httpx.TransportError:
            return None

    def ingresses():
        found = [each for each in cluster.processes() if each.cmdline()[:1] and ":ingress" in each.cmdline()[0]]
        return [each for each in found if any(own.laddr.port == port for own in each.net_connections())]

    args = {"dtype": "float32", "max_model_len": 2048, "kv_cache_memory_bytes": 64 << 20}
    config = {
        "models": [{"name": str(tiny_model), "alias": "tiny", "engine_args": args}],
        "http": {"replicas": 3},
        "pool": {"dram": "64MiB"},
        "tenants": TENANTS | {"slow": {"keys": [{"name": "app", "secret": "slow"}], "tokens_per_minute": RATE}},
    }
    with (
        Collector() as collector,
        LiveCluster(
            tmp_path, config, "acme-app", environment={"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url}
        ) as cluster,
    ):
        port = httpx.URL(cluster.url).port
        ids = [complete("acme-app").headers["x-request-id"] for _ in range(20)][::-1]
        began_s = time.monotonic()
        with ThreadPoolExecutor(90) as threads:
            replies = list(threads.map(complete, ["slow"] * 90))
        used = sum(reply.json()["usage"]["total_tokens"] for reply in replies if reply.is_success)
        allowed = RATE * (1 + (time.monotonic() - began_s) / 60)
        print(f"A burst of {90 * 300} tokens got {used}, where {allowed:.0f} were due.")
        assert RATE <= used < 2 * allowed
        until(lambda: sum(span.name == "request" for span in collector.spans()) == 110, 60)

        first, second, _ = ingresses()
        first.suspend()
        assert until(listed, 120) == ids
        first.kill()
        second.kill()
        psutil.wait_procs([first, second], 10)
        assert until(listed, 60) == ids
        until(lambda: len(ingresses()) == 3, 300)
        until(lambda: all(listed() == ids for _ in range(20)), 60)

        body = {"model": "tiny", "prompt": "Hi", "max_tokens": 2000, "ignore_eos": True, "stream": True}
        with cluster.http.stream("POST", "/v1/completions", json=body) as stream:
            cluster.process.send_signal(signal.SIGTERM)
            until(lambda: cluster.http.get("/readyz").status_code == 503, 30)
            assert stream.read().endswith(b"data: [DONE]\n\n")
        assert cluster.process.wait(180) == 0
