"""Real engines in processes of their own, each with the pool's connector and no ingress."""

import uuid
from contextlib import contextmanager
from typing import NamedTuple

import pytest
from forked_engines import forked_engines
from waiting import until

from memplane.engine.connector.options import ConnectorOptions


class Answer(NamedTuple):
    tokens: list[int]
    logprobs: list[float]
    num_reused: int

    def equals(self, other):
        return self.tokens == other.tokens and self.logprobs == pytest.approx(other.logprobs, abs=2e-3)


class Filler:
    """An extension of vLLM's worker."""

    def fill_cache(self, byte):
        """As if other requests had used every block."""
        for layer in self.vllm_config.compilation_config.static_forward_context.values():
            cache = getattr(layer, "kv_cache", ())
            for tensor in cache if isinstance(cache, tuple) else [cache]:
                tensor.untyped_storage().fill_(byte)


class PooledEngine:
    def __init__(self, llm, shard):
        self.llm, self.shard = llm, shard

    def ask(self, prompt, max_tokens=8, *, cold=False, forget=True, **options):
        return self.ask_all([prompt], max_tokens, cold=cold, forget=forget, **options)[0]

    def ask_all(self, prompts, max_tokens=8, *, cold=False, forget=True, **options):
        """Unless told otherwise, the engine first forgets its own cache."""
        from vllm import SamplingParams

        if forget:
            self.forget()
        extra = ConnectorOptions(use_cache=not cold, **options).as_extra_args()
        params = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True, logprobs=0, extra_args=extra)
        inputs = [each if isinstance(each, dict) else {"prompt_token_ids": each} for each in prompts]
        inputs = [each | {"cache_salt": uuid.uuid4().hex if cold else "shared"} for each in inputs]
        answers = []
        for output in self.llm.generate(inputs, params, use_tqdm=False):
            reply = output.outputs[0]
            logprobs = [row[token].logprob for token, row in zip(reply.token_ids, reply.logprobs, strict=True)]
            answers.append(Answer(list(reply.token_ids), logprobs, output.num_cached_tokens))
        return answers

    def forget(self):
        """vLLM does so only once every block is free. So this waits for the stores, and fails if a block leaks."""
        until(self.llm.reset_prefix_cache, period_s=0.005)
        until(lambda: not self.shard.server.describe()["pending_writes"], period_s=0.005)


@contextmanager
def pooled_engine(model, shard, codec="exact", **options):
    from vllm import LLM

    from memplane.engine.connector.pool_connector import transfer_config

    settings = {"dtype": "float32", "max_model_len": 4608, "max_num_seqs": 4, "kv_cache_memory_bytes": 768 << 20}
    settings["worker_extension_cls"] = f"{__name__}.Filler"
    if "kv_transfer_config" not in options:
        settings["kv_transfer_config"] = transfer_config(shard.local, codec)
    with forked_engines():
        llm = LLM(str(model), **settings | options)
    try:
        yield PooledEngine(llm, shard)
    finally:
        llm.llm_engine.engine_core.shutdown()
