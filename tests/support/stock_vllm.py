"""`memplane pool` and `vllm serve`, each run as its user would."""

import shlex
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import httpx
from pooled_engines import Answer
from waiting import until

from memplane.benchmarks.server_process import server_process
from memplane.cluster.launch.preflight import free_port
from memplane.kvpool.link import LOCAL_SECRET
from memplane.kvpool.server import ShardServer
from memplane.wire.client import BlockingClient
from memplane.wire.frames import Address

MEMPLANE = str(Path(sys.executable).with_name("memplane"))
VLLM = str(Path(sys.executable).with_name("vllm"))


class Pool:
    def __init__(self, socket, *words):
        self.socket = socket
        self._command = [MEMPLANE, "pool", "--socket", str(socket), *words]
        self.process = None
        self.server = self  # It stands in for a StandaloneShard.

    def start(self):
        self.process = subprocess.Popen(self._command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        self.options = shlex.split(self.process.stdout.readline())
        assert self.options, self.process.stderr.read()

    def stop(self, number=signal.SIGTERM):
        """Returns what it wrote to standard error."""
        self.process.send_signal(number)
        return self.process.communicate(timeout=60)[1]

    def describe(self):
        client = BlockingClient(Address(str(self.socket)), LOCAL_SECRET, 10)
        try:
            return client.call(ShardServer.describe)
        finally:
            client.close()

    def num_chunks(self):
        return self.describe()["tiers"][0]["chunks"]


@contextmanager
def running_pool(*words):
    with tempfile.TemporaryDirectory() as folder:  # A socket's path must be short.
        pool = Pool(Path(folder, "pool.sock"), *words)
        try:
            pool.start()
            yield pool
        finally:
            if pool.process.returncode is None:
                pool.stop(signal.SIGKILL)


class Vllm:
    def __init__(self, server):
        self.server = server

    def post(self, path, body=None, **settings):
        return httpx.post(self.server.url + path, json=body, timeout=120, trust_env=False, **settings)

    def ask(self, prompt, **fields):
        body = {"prompt": prompt, "logprobs": 0} | _GREEDY | fields
        reply = self.post("/v1/completions", body).raise_for_status().json()
        choice = reply["choices"][0]
        return Answer(choice["token_ids"], choice["logprobs"]["token_logprobs"], _num_cached(reply))

    def chat(self, content, **fields):
        body = {"messages": [{"role": "user", "content": content}], "logprobs": True} | _GREEDY | fields
        reply = self.post("/v1/chat/completions", body).raise_for_status().json()
        choice = reply["choices"][0]
        logprobs = [each["logprob"] for each in choice["logprobs"]["content"]]
        return Answer(choice["token_ids"], logprobs, _num_cached(reply))

    def forget(self):
        """Its own cache. vLLM does so only once its stores have ended."""
        until(lambda: self.post("/reset_prefix_cache").json()["success"])


_GREEDY = {"model": "tiny", "temperature": 0, "max_tokens": 8, "ignore_eos": True, "return_token_ids": True}


def _num_cached(reply):
    return (reply["usage"]["prompt_tokens_details"] or {}).get("cached_tokens", 0)


@contextmanager
def vllm_serve(model, *words, **variables):
    """It may still be starting: call `server.wait_until_ready`."""
    port = free_port()
    command = [VLLM, "serve", str(model), "--host=127.0.0.1", f"--port={port}", "--served-model-name=tiny"]
    command += ["--dtype=float32", "--max-model-len=1024", "--kv-cache-memory-bytes=128M", "--max-num-seqs=4"]
    command += ["--enable-prompt-tokens-details", *words]
    variables = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_WORKER_MULTIPROC_METHOD": "fork"} | variables
    with server_process("vllm serve", command, port, variables) as server:
        yield Vllm(server)
