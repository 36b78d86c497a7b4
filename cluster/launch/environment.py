"""The switches that keep Ray and vLLM on this machine. Ray reads them when it is imported, so this file must not."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

CONTROL_INTERVAL = "RAY_SERVE_CONTROL_LOOP_INTERVAL_S"
EVERY_CLUSTER = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",  # Ray otherwise reports that reports are off.
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_MEDIA_URL_ALLOW_REDIRECTS": "0",  # A redirect would lead out of the allowed domains.
    "VLLM_ENABLE_RESPONSES_API_STORE": "0",
    CONTROL_INTERVAL: "1",  # At the default, an idle controller takes a twentieth of a core.
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "10000",  # At the default, each deployment wakes ten times a second.
    # The store is meant to be nearly full. Ray would take that for a leak, and stop every process to collect garbage.
    "RAY_plasma_store_usage_trigger_gc_threshold": "2",
    "RAY_worker_niceness": "0",  # By default, engines and ingresses would run behind every other process.
    # A replica's workers share its node.
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
# With these, a deployment's code runs on Serve's own event loop. The launcher has none, and goes without.
EVERY_ACTOR = EVERY_CLUSTER | {"RAY_SERVE_THROUGHPUT_OPTIMIZED": "1", "RAY_SERVE_ENABLE_DIRECT_INGRESS": "0"}
_ONE_NODE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Loopback, with no probe of a public address to find our own.
    "RAY_AUTH_MODE": "token",
    # Ray's agent gathers these for a dashboard, and there is none.
    "REPORTER_UPDATE_INTERVAL_MS": "3600000",
    "SCAN_EVENT_DIR_INTERVAL_SECONDS": "3600",
    "RAY_DASHBOARD_AGGREGATOR_AGENT_CHECK_MAIN_THREAD_LIVENESS_INTERVAL_SECONDS": "5",
    "RAY_DASHBOARD_AGENT_CHECK_PARENT_INTERVAL_S": "2",
}


def prepare_process(*, own_cluster: bool) -> None:
    os.environ |= EVERY_CLUSTER
    if own_cluster:
        os.environ |= _ONE_NODE
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))


@contextmanager
def private_home(folder: Path) -> Iterator[None]:
    """Start Ray's head inside this. Without that file in its home, it asks cloud metadata services where it is."""
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    real_home = str(Path.home())
    os.environ["HOME"] = str(folder)
    try:
        yield
    finally:
        os.environ["HOME"] = real_home
