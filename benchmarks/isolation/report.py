"""`bench isolation`: how long one tenant's costliest requests make another tenant wait.

One replica serves the random model of `bench overhead`. One tenant sends each load of `loads.py` in turn: the largest
bodies, conversations and schemas that are accepted, larger ones that are refused, many streams, uploads and directives.
The last load kills the only workflow worker.

Meanwhile, and for 2 s more, another tenant streams one reply after another. Four times a second it also asks for one
token, for /readyz and for output under a new schema, and it adds a note. A "gap" is its longest wait for any token or
for /readyz. A "wait" is its longest for a note or for structured output. `worst_gap_s` and `worst_wait_s` are the
largest over all loads. The run fails if that tenant gets any error.
"""

import secrets
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import httpx

from memplane.benchmarks.data import BenchmarkError
from memplane.benchmarks.isolation import bystander
from memplane.benchmarks.isolation.loads import loads
from memplane.benchmarks.memplane_up import memplane_up
from memplane.benchmarks.overhead import random_model
from memplane.benchmarks.result import Result, bars

AFTERMATH_S = 2.0  # Work may go on after its request has ended.


def measure(folder: Path, progress: Callable[[str], None]) -> Result:
    """The model is written to `folder`."""
    random_model.save_random_model(folder)
    keys = {tenant: secrets.token_hex(16) for tenant in ("noisy", "quiet")}
    roles = ["use", "curate", "admin"]
    tenants = {tenant: {"keys": [{"name": "key", "secret": key, "roles": roles}]} for tenant, key in keys.items()}
    gaps_s = dict[str, float]()
    waits_s = dict[str, float]()
    own_s = dict[str, float]()
    progress("memplane up: starting")
    with (
        memplane_up(random_model.served(folder, 1), {"tenants": tenants}, variables=random_model.ON_CPU) as server,
        _client(server.port, keys["noisy"]) as noisy,
        _client(server.port, keys["quiet"]) as quiet,
    ):
        with bystander.watching(quiet):  # This loads the embedder and the grammar's compiler.
            pass
        for name, load in loads().items():
            with bystander.watching(quiet) as longest_s:
                began_s = time.perf_counter()
                statuses = Counter(load(noisy))
                own_s[f"{name}_s"] = took_s = time.perf_counter() - began_s
                time.sleep(AFTERMATH_S)
            waits = ", ".join(f"{probe} {wait_s:.2f} s" for probe, wait_s in longest_s.items())
            progress(f"{name}: {dict(statuses)} in {took_s:.2f} s. The other tenant waited: {waits}")
            if 500 in statuses:
                raise BenchmarkError(f"The load '{name}' got a 500.")
            gaps_s[f"{name}_gap_s"] = max(longest_s["stream"], longest_s["first_token"], longest_s["readiness"])
            waits_s[f"{name}_wait_s"] = max(longest_s["note"], longest_s["structured"])
    worst = {"worst_gap_s": max(gaps_s.values()), "worst_wait_s": max(waits_s.values())}
    return Result(
        "isolation", _METHOD, worst | gaps_s | waits_s | own_s, bars(gaps_s, "The other tenant's longest gap, s")
    )


def _client(port: int, key: str) -> httpx.Client:
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=8)
    url = f"http://127.0.0.1:{port}"
    return httpx.Client(base_url=url, headers={"x-api-key": key}, timeout=600, limits=limits, trust_env=False)


_METHOD = (
    "One replica of a one-layer Llama with RANDOM WEIGHTS, on the CPU, and the default embedding model. One tenant "
    f"sends each load in turn. Meanwhile, and for {AFTERMATH_S:.0f} s more, another streams one reply of "
    f"{bystander.STREAM_TOKENS} tokens after another. Every {bystander.PAUSE_S} s it also asks for one token, for "
    "/readyz and for output under a new schema, and adds a note. A gap is its longest wait for any token or for "
    "/readyz. A wait is its longest for a note or for structured output. Both clients share the cluster's cores."
)
