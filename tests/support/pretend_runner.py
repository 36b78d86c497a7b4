"""A stand-in for vLLM's GPU worker and its model. It calls vLLM's own ActiveKVConnector in the GPU runner's order.

A token's KV is a hash of the prompt up to it, so a pass knows what every block that it reads must hold.
A step queues zeroing and block copies, the pass, the tokens' copy to the scheduler, and last the draft.
"""

from dataclasses import dataclass

import numpy as np
import torch
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, MambaManager, SlidingWindowManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayerConfig, MambaSpec
from vllm.v1.outputs import AsyncModelRunnerOutput, ModelRunnerOutput
from vllm.v1.worker.gpu.kv_connector import ActiveKVConnector
from vllm.v1.worker.utils import allocate_kv_cache

TOKEN_BYTES = 16
WINDOW = 24
STOP_TOKEN = 7
REJECTED = 1  # The KV of a draft that was not accepted.


def layer_configs(names, block_tokens):
    spec = AttentionSpec(block_size=block_tokens, num_kv_heads=1, head_size=2, dtype=torch.float32)
    state = MambaSpec(block_size=block_tokens, shapes=((block_tokens * TOKEN_BYTES // 4,),), dtypes=(torch.float32,))
    full = FullAttentionManager.layer_config(spec)
    known = {
        "full": full,
        "draft": KVCacheLayerConfig(full.manager_config, spec, is_draft=True),
        "window": SlidingWindowManager.layer_config(spec, sliding_window=WINDOW),
        "state": MambaManager.layer_config(state, enable_prefix_caching=True),
    }
    return {f"layers.{index}.{name}": known[name] for index, name in enumerate(names)}


@dataclass
class _Sequence:
    hashes: list[int]
    tables: list[list[int]]
    num_computed: int

    def append(self, token):
        self.hashes.append(hash((self.hashes[-1] if self.hashes else 0, token)) % (1 << 30) + 2)

    def sample(self):
        token = self.hashes[-1] % 50
        self.append(token)
        return token


class _Output(AsyncModelRunnerOutput):
    def __init__(self, gpu, output, take_transfer_results):
        self._gpu = gpu
        self._sampled = gpu.record()
        self._output = output
        self._take_transfer_results = take_transfer_results

    def get_output(self):
        self._gpu.synchronize(self._sampled)
        self._take_transfer_results(self._output)
        return self._output

    def get_kv_connector_output(self):
        return self._output.kv_connector_output


class PretendWorker:
    def __init__(self, config, gpu, layer_names, num_blocks, make_connector):
        self.faults = []
        """What the passes read that they should not have."""
        self._config = config
        self._gpu = gpu
        self._block_tokens = config.cache_config.block_size
        self._layer_configs = layer_configs(layer_names, self._block_tokens)
        self._make_connector = make_connector
        self._sequences = {}
        config.cache_config.num_gpu_blocks_override = num_blocks

    # At the start.

    def get_kv_cache_layer_configs(self):
        return self._layer_configs

    def get_supported_kv_cache_layouts(self):
        return ["LBHNC", "BLHNC"]

    def determine_available_memory(self):
        return 1 << 20

    def initialize_from_config(self, configs):
        (cache,) = configs
        tensors = allocate_kv_cache(
            cache, torch.device("cpu"), self._config.cache_config.get_resolved_kv_cache_layout()
        )
        self._layers = {
            name.rpartition(".")[2]: (index, tensors[name].view(torch.int32).view(cache.num_blocks, -1, 4).numpy())
            for index, group in enumerate(cache.kv_cache_groups)
            for name in group.layer_names
        }
        self.pool_connector = self._make_connector(cache)
        self.connector = ActiveKVConnector(self._config, tensors)

    def get_kv_connector_handshake_metadata(self):
        return {(0, 0): self.pool_connector.get_handshake_metadata()}

    def _ignore(self, *arguments):
        pass

    set_kv_cache_layout = notify_kv_cache_ready = _ignore

    def shutdown(self):
        self.pool_connector.shutdown()

    # In each step.

    def execute_model(self, step):
        self._update_sequences(step)
        for block_id in step.new_block_ids_to_zero or ():
            self._gpu.queue(self._zero, block_id)
        for source, target in step.kv_cache_block_copies or ():
            self._gpu.queue(self._copy, source, target)
        if not step.total_num_scheduled_tokens:
            output = self.connector.no_forward(step)
            self._gpu.idle()
            return output
        self.connector.pre_forward(step)
        self._pause()
        self._step = step
        self._sampled = []
        self._passes = []
        for request_id, num_tokens in step.num_scheduled_tokens.items():
            num_drafts = len(step.scheduled_spec_decode_tokens.get(request_id, ()))
            self._plan(self._sequences[request_id], num_tokens, num_drafts)
        self._gpu.queue(self._forward, self._passes)
        self.connector.finish_forward()
        self._pause()
        return None

    def sample_tokens(self, grammar):
        request_ids = list(self._step.num_scheduled_tokens)
        output = ModelRunnerOutput(request_ids, sampled_token_ids=self._sampled)
        pending = _Output(self._gpu, output, self.connector.transfer_results_taker())
        has_draft = "draft" in self._layers
        output.kv_connector_output = self.connector.post_forward(self._step.finished_req_ids, defer_finalize=has_draft)
        if has_draft:
            self._gpu.drift()
            self._gpu.queue(self._draft, self._passes)
            self.connector.finalize_step()
        self._pause()
        return pending

    def _pause(self):
        """A worker in a process of its own polls between calls."""
        self._gpu.drift()
        if not self._gpu.is_steady and self.connector.next_poll_time() is not None and self._gpu.rng.random() < 0.5:
            self.connector.poll()

    def _update_sequences(self, step):
        for request_id in (*step.finished_req_ids, *(step.preempted_req_ids or ())):
            self._sequences.pop(request_id, None)
        for new in step.scheduled_new_reqs:
            sequence = _Sequence([], [list(table) for table in new.block_ids], new.num_computed_tokens)
            for token in new.prefill_token_ids:
                sequence.append(int(token))
            self._sequences[new.req_id] = sequence
        running = step.scheduled_cached_reqs
        for request_id, new_ids in zip(running.req_ids, running.new_block_ids, strict=True):
            for table, ids in zip(self._sequences[request_id].tables, new_ids or (), strict=False):
                table += ids

    def _plan(self, sequence, num_tokens, num_drafts):
        start = sequence.num_computed
        num_accepted = self._gpu.rng.randint(0, num_drafts)
        sequence.num_computed += num_tokens - num_drafts + num_accepted
        self._sampled.append([sequence.sample() for _ in range(sequence.num_computed + 1 - len(sequence.hashes))])
        tables = [np.array(table) for table in sequence.tables]
        self._passes.append((tables, np.array(sequence.hashes), start, sequence.num_computed, start + num_tokens))

    # On the pretend GPU.

    def _zero(self, block_id):
        for _, layer in self._layers.values():
            layer[block_id] = 0

    def _copy(self, source, target):
        for _, layer in self._layers.values():
            layer[target] = layer[source]

    def _forward(self, passes):
        for name in self._layers.keys() & {"full", "window"}:
            self._attend(name, passes, lookahead=0)
        if "state" in self._layers:
            self._recur(passes)

    def _draft(self, passes):
        self._attend("draft", passes, lookahead=1)

    def _attend(self, name, passes, lookahead):
        """All write before any reads, since requests of one step may share new blocks."""
        group, layer = self._layers[name]

        def rows(tables, first, end):
            blocks, places = np.divmod(np.arange(first, end), self._block_tokens)
            return tables[group][blocks], places

        for tables, hashes, start, end, drafts_end in passes:
            layer[rows(tables, start, end)] = hashes[start + lookahead : end + lookahead, None]
            layer[rows(tables, end, drafts_end)] = REJECTED
        for tables, hashes, start, end, _ in passes:
            first = max(start - WINDOW + 1, 0) if name == "window" else 0
            if (layer[rows(tables, first, end)] != hashes[first + lookahead : end + lookahead, None]).any():
                self.faults.append(f"wrong KV in the {name} layer, before token {end}")
            if (layer[tables[group][(end - 1) // self._block_tokens]] < 0).any():
                self.faults.append(f"an old state in the {name} layer's last block, after token {end}")

    def _recur(self, passes):
        """A state is negative, to stand for bytes that attention could take for NaN."""
        group, layer = self._layers["state"]
        for tables, hashes, start, end, _ in passes:
            if start and (layer[tables[group][(start - 1) // self._block_tokens]] != -hashes[start - 1]).any():
                self.faults.append(f"a wrong state at token {start}")
            layer[tables[group][(end - 1) // self._block_tokens]] = -hashes[end - 1]
