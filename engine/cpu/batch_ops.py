"""The bookkeeping that vLLM's CPU model runner expects to find compiled, under `torch.ops._C`.

vLLM fixes the names and the order of arguments. Per-request state lives in tables with one row for each request in
flight; `rows[i]` is the row of the batch's i-th request, whose tokens are `starts[i]:starts[i + 1]` of the batch.
The work is done on NumPy views, whose indexing costs a tenth of torch's.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor


def _spans(rows: Tensor, starts: Tensor) -> Iterator[tuple[int, int, int]]:
    """Yield each request's row, and where its tokens start and end in the batch."""
    edges = starts.tolist()
    return zip(rows.tolist(), edges, edges[1:], strict=False)


def init_cpu_memory_env(numa_nodes: list[int]) -> None:
    """Leave placement to the kernel: vLLM would bind every engine's memory to the first NUMA node."""


def gather_block_table_cpu(table: Tensor, out: Tensor, rows: Tensor, num_blocks: Tensor, num_padded: int) -> None:
    """Copy the batch's block lists into `out`, which the caller has zeroed."""
    source = table.numpy()
    target = out.numpy()
    counts = num_blocks.numpy()
    for i, row in enumerate(rows.tolist()):
        target[i, : counts[row]] = source[row, : counts[row]]


def compute_slot_mapping_cpu(
    table: Tensor,
    slots: Tensor,
    rows: Tensor,
    starts: Tensor,
    positions: Tensor,
    block_size: int,
    enabled: bool,
    no_slot: int,
) -> None:
    """Write where in the cache each token's KV belongs."""
    out = slots.numpy()
    out[:] = no_slot
    for row, start, end in _spans(rows, starts):
        if enabled and row >= 0:
            block, within = np.divmod(positions.numpy()[start:end], block_size)
            out[start:end] = table.numpy()[row, block].astype(np.int64) * block_size + within


def prepare_prefill_inputs_cpu(
    input_ids: Tensor,
    lookahead: Tensor,
    rows: Tensor,
    starts: Tensor,
    all_tokens: Tensor,
    prefill_lens: Tensor,
    num_computed: Tensor,
) -> None:
    """Write the next piece of each unfinished prompt. Only drafters read `lookahead`, so it is left alone."""
    for row, start, end in _spans(rows, starts):
        done = num_computed.numpy()[row]
        if done < prefill_lens.numpy()[row]:
            input_ids.numpy()[start:end] = all_tokens.numpy()[row, done : done + end - start]


def prepare_pos_seq_lens_cpu(
    rows: Tensor, starts: Tensor, num_computed: Tensor, positions: Tensor, seq_lens: Tensor
) -> None:
    """Write each token's position, and each request's length after this step."""
    lengths = seq_lens.numpy()
    lengths[:] = 0
    for i, (row, start, end) in enumerate(_spans(rows, starts)):
        done = num_computed.numpy()[row]
        lengths[i] = done + end - start
        positions.numpy()[start:end] = np.arange(done, lengths[i])


def prepare_mrope_positions_cpu(
    positions: Tensor,
    prompt_positions: Tensor,
    deltas: Tensor,
    rows: Tensor,
    starts: Tensor,
    prefill_lens: Tensor,
    num_computed: Tensor,
) -> None:
    """Write positions that have several axes: the stored ones within the prompt, a shifted count after it."""
    out = positions.numpy()
    stored = prompt_positions.unflatten(0, (-1, len(out))).numpy()
    for row, start, end in _spans(rows, starts):
        index = np.arange(end - start) + num_computed.numpy()[row]
        in_prompt = index[0] < prefill_lens.numpy()[row]
        out[:, start:end] = stored[row][:, index] if in_prompt else index + deltas.numpy()[row]


def combine_sampled_and_draft_tokens_cpu(
    input_ids: Tensor,
    rows: Tensor,
    last_sampled: Tensor,
    starts: Tensor,
    seq_lens: Tensor,
    prefill_lens: Tensor,
    drafts: Tensor,
    logit_starts: Tensor,
    num_logits: int,
    num_sampled_per_step: int,
) -> Tensor:
    """Feed each decoding request its last token. Return the index of every request's final token in the batch."""
    assert num_logits == len(rows) and num_sampled_per_step == 1, "drafts are inserted afterwards"
    row_ids = rows.numpy()
    finals = starts.numpy()[1 : num_logits + 1].astype(np.int64) - 1
    decoding = seq_lens.numpy()[:num_logits] > prefill_lens.numpy()[row_ids]
    input_ids.numpy()[finals[decoding]] = last_sampled.numpy()[row_ids[decoding], 0]
    return torch.from_numpy(finals)


def get_prompt_logprobs_token_ids_cpu(
    num_tokens: int, starts: Tensor, rows: Tensor, num_computed: Tensor, all_tokens: Tensor
) -> Tensor:
    """Return the token that follows each token of the batch, or 0 past the end of the table."""
    following = np.zeros(num_tokens, np.int64)
    for row, start, end in _spans(rows, starts):
        known = all_tokens.numpy()[row, num_computed.numpy()[row] + 1 :][: end - start]
        following[start : start + len(known)] = known
    return torch.from_numpy(following)


def post_update_cpu(
    rows: Tensor,
    num_computed: Tensor,
    last_sampled: Tensor,
    output_counts: Tensor | None,
    sampled: Tensor,
    num_sampled: Tensor,
    num_rejected: Tensor,
    starts: Tensor | None,
    all_tokens: Tensor,
    total_lens: Tensor,
) -> None:
    """Record a finished step in the per-request tables."""
    history = all_tokens.numpy()
    lengths = total_lens.numpy()
    query_lens = np.zeros(len(rows), np.int32) if starts is None else np.diff(starts.numpy())
    for i, row in enumerate(rows.tolist()):
        if row < 0:
            continue
        for token in sampled.numpy()[i, : num_sampled.numpy()[i]]:
            last_sampled.numpy()[row] = token
            if lengths[row] < history.shape[1]:
                history[row, lengths[row]] = token
            lengths[row] += 1
            if output_counts is not None:
                output_counts.numpy()[row, token] += 1
        num_computed.numpy()[row] += query_lens[i] - num_rejected.numpy()[i]


OPS = (
    init_cpu_memory_env,
    gather_block_table_cpu,
    compute_slot_mapping_cpu,
    prepare_prefill_inputs_cpu,
    prepare_pos_seq_lens_cpu,
    prepare_mrope_positions_cpu,
    combine_sampled_and_draft_tokens_cpu,
    get_prompt_logprobs_token_ids_cpu,
    post_update_cpu,
)
