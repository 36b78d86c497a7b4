"""The same agents on a cluster whose caches hold half of their contexts, with conversations held back and without."""

import math
import random
import shutil
import statistics
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import httpx

from memplane.benchmarks.data import BenchmarkError
from memplane.benchmarks.memplane_up import memplane_up
from memplane.benchmarks.namespaces import NamespaceCluster
from memplane.benchmarks.overhead.random_model import ON_CPU, TOKENIZER_MODEL
from memplane.cluster.config.schema import HttpConfig
from memplane.cluster.launch.preflight import SPARE_STORE_BYTES, free_port
from memplane.engine.config import ModelConfig
from memplane.engine.download import model_folder

NUM_NODES = 2
AGENTS = {"large": 12, "medium": 8, "small": 4}
"""By tenant."""
SYSTEM_TOKENS = 128
TASK_TOKENS = 800, 1500
NUM_TURNS = 9, 15
RESULT_TOKENS = 16, 80
REPLY_TOKENS = 8
PAUSE_S = 0.3  # The median.
START_GAP_S = 0.2
OVERLOAD = 2
ENGINE_SHARE = 1 / 3  # Of the capacity. The pool has the rest.
BLOCK_TOKENS = 32
SHAPE = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 8, "num_key_value_heads": 2}
HEAD_SIZE = 64
TOKEN_BYTES = SHAPE["num_hidden_layers"] * SHAPE["num_key_value_heads"] * HEAD_SIZE * 2 * 4
VOCAB_SIZE = 49152

METHOD = (
    f"{sum(AGENTS.values())} agents of {len(AGENTS)} tenants each take {NUM_TURNS[0]} to {NUM_TURNS[1]} turns, with "
    f"tool pauses of about {PAUSE_S} s, on {NUM_NODES} namespace nodes with one engine each. The model is a Llama of "
    "20 million random weights. Their contexts, at their mean length, are twice the engines' caches and the pool "
    "together. The same turns run to the end on a fresh cluster with `http.max_hold_s: 0`, and on one with the "
    "default; both have the default eviction policy. A tenant's share is of the turns answered until the first tenant "
    "has finished. A wait is a whole request, as its client sees it."
)


class Step(NamedTuple):
    pause_s: float
    tokens: list[int]
    """Added to the context before the turn."""


class Agent(NamedTuple):
    tenant: str
    steps: list[Step]

    @property
    def mean_tokens(self) -> float:
        lengths = accumulate(len(step.tokens) + REPLY_TOKENS for step in self.steps)
        return statistics.mean(lengths)


class Answer(NamedTuple):
    tenant: str
    ended_s: float
    """Since the run began."""
    wait_s: float
    num_tokens: int
    num_reused: int


def measure(folder: Path, progress: Callable[[str], object]) -> dict[str, float]:
    agents = write_agents(random.Random(0))
    num_shared = SYSTEM_TOKENS * (len(agents) - len(AGENTS))
    live_tokens = sum(agent.mean_tokens for agent in agents) - num_shared
    node_tokens = live_tokens / OVERLOAD / NUM_NODES
    engine_tokens = math.ceil(node_tokens * ENGINE_SHARE / BLOCK_TOKENS) * BLOCK_TOKENS
    pool_bytes = int((node_tokens - engine_tokens) * TOKEN_BYTES)
    model = save_model(folder / "admission-model", engine_tokens)
    tenants = {tenant: {"keys": [{"name": "agents", "secret": f"{tenant}-key"}]} for tenant in AGENTS}
    figures = {"context_tokens": live_tokens, "capacity_tokens": node_tokens * NUM_NODES}
    nodes = NamespaceCluster(NUM_NODES, pool_bytes + SPARE_STORE_BYTES)
    nodes.variables |= ON_CPU
    with nodes:
        for arm, max_hold_s in (("fifo", 0), ("held", HttpConfig().max_hold_s)):
            progress(f"Running {len(agents)} agents with http.max_hold_s: {max_hold_s:g}")
            http = {"port": free_port(), "max_hold_s": max_hold_s}
            sections = {"http": http, "pool": {"dram": pool_bytes}, "tenants": tenants}
            with memplane_up(model, sections, nodes.address, ON_CPU):
                answers = run_agents(f"http://127.0.0.1:{http['port']}", agents)
            figures |= {f"{arm}_{name}": figure for name, figure in summarise(answers).items()}
    return {"throughput_over_fifo": figures["held_turns_per_s"] / figures["fifo_turns_per_s"], **figures}


def write_agents(rng: random.Random) -> list[Agent]:
    def words(count: int) -> list[int]:
        return rng.choices(range(100, VOCAB_SIZE), k=count)

    systems = {tenant: words(SYSTEM_TOKENS) for tenant in AGENTS}
    tenants = list(Counter(AGENTS).elements())
    rng.shuffle(tenants)
    agents = []
    for number, tenant in enumerate(tenants):
        steps = [Step(number * START_GAP_S, systems[tenant] + words(rng.randint(*TASK_TOKENS)))]
        for _ in range(rng.randint(*NUM_TURNS) - 1):
            steps.append(Step(rng.lognormvariate(math.log(PAUSE_S), 0.6), words(rng.randint(*RESULT_TOKENS))))
        agents.append(Agent(tenant, steps))
    return agents


def run_agents(url: str, agents: Sequence[Agent]) -> list[Answer]:
    with httpx.Client(base_url=url, timeout=300, trust_env=False) as client, ThreadPoolExecutor(len(agents)) as threads:
        began_s = time.monotonic()
        runs = threads.map(lambda agent: _run_agent(client, agent, began_s), agents)
        return [answer for answers in runs for answer in answers]


def summarise(answers: Sequence[Answer]) -> dict[str, float]:
    first_done_s = min(max(each.ended_s for each in answers if each.tenant == tenant) for tenant in AGENTS)
    served = Counter(each.tenant for each in answers if each.ended_s <= first_done_s)
    figures = {
        "turns_per_s": len(answers) / max(each.ended_s for each in answers),
        "reuse": sum(each.num_reused for each in answers) / sum(each.num_tokens for each in answers),
        "median_wait_s": statistics.median(each.wait_s for each in answers),
        "longest_wait_s": max(each.wait_s for each in answers),
    }
    for tenant in AGENTS:
        figures[f"{tenant}_tenant_share"] = served[tenant] / served.total()
        figures[f"{tenant}_tenant_done_s"] = max(each.ended_s for each in answers if each.tenant == tenant)
    return figures


def _run_agent(client: httpx.Client, agent: Agent, began_s: float) -> list[Answer]:
    context: list[int] = []
    answers = []
    for step in agent.steps:
        time.sleep(step.pause_s)
        context += step.tokens
        body = {"prompt": context, "max_tokens": REPLY_TOKENS, "temperature": 0}
        body |= {"ignore_eos": True, "return_token_ids": True}
        sent_s = time.monotonic()
        response = client.post("/v1/completions", json=body, headers={"x-api-key": f"{agent.tenant}-key"})
        now_s = time.monotonic()
        if response.is_error:
            raise BenchmarkError(f"An agent's turn was refused: {response.text}")
        reply = response.json()
        num_reused = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        answers.append(Answer(agent.tenant, now_s - began_s, now_s - sent_s, len(context), num_reused))
        context += reply["choices"][0]["token_ids"]
    return answers


def save_model(folder: Path, engine_tokens: int) -> ModelConfig:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.for_model(
        "llama",
        vocab_size=VOCAB_SIZE,
        num_attention_heads=SHAPE["hidden_size"] // HEAD_SIZE,
        max_position_embeddings=engine_tokens,
        tie_word_embeddings=True,
        **SHAPE,
    )
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    for path in model_folder(TOKENIZER_MODEL).glob("tokenizer*.json"):
        shutil.copyfile(path, folder / path.name)
    args = {"dtype": "float32", "block_size": BLOCK_TOKENS, "max_model_len": engine_tokens - BLOCK_TOKENS}
    args["kv_cache_memory_bytes"] = engine_tokens * TOKEN_BYTES
    return ModelConfig.model_validate({"name": str(folder), "replicas": NUM_NODES, "engine_args": args})
