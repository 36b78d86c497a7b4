"""Puts drafts into a batch, and keeps those that the sampler would have drawn anyway.

The sampler's noise depends on seed and position alone. So it samples after every draft as it would in a step of its
own, and the output is that of an engine which does not speculate.
"""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.cpu.input_batch import InputBatch
from vllm.v1.worker.cpu.sampler import SamplerOutput

_PLACEHOLDER = -1


def without_placeholders(step: SchedulerOutput) -> SchedulerOutput:
    """Drop the drafts with which the scheduler pads a lone prompt token for CUDA graphs. They count as rejected."""
    drafts = step.scheduled_spec_decode_tokens
    padding = {request: len(tokens) for request, tokens in drafts.items() if _PLACEHOLDER in tokens}
    if not padding:
        return step
    counts = {request: count - padding.get(request, 0) for request, count in step.num_scheduled_tokens.items()}
    return replace(
        step,
        num_scheduled_tokens=counts,
        total_num_scheduled_tokens=sum(counts.values()),
        scheduled_spec_decode_tokens={request: tokens for request, tokens in drafts.items() if request not in padding},
    )


def insert_drafts(batch: InputBatch, drafts: dict[str, list[int]], last_sampled: Tensor) -> None:
    """Write each request's drafts after its last token, and ask for logits at all of them."""
    input_ids = batch.input_ids.numpy()
    ends = batch.query_start_loc_np[1:]
    counts = np.ones(batch.num_reqs, np.int32)
    for i, request in enumerate(batch.req_ids):
        if tokens := drafts.get(request):
            counts[i] += len(tokens)
            input_ids[ends[i] - counts[i] : ends[i]] = [int(last_sampled[batch.idx_mapping_np[i]]), *tokens]

    batch.cu_num_logits_np = np.concatenate(([0], counts.cumsum())).astype(np.int32)
    within = np.arange(counts.sum()) - batch.cu_num_logits_np[:-1].repeat(counts)
    batch.cu_num_logits = torch.from_numpy(batch.cu_num_logits_np)
    batch.logits_indices = torch.from_numpy((ends - counts).repeat(counts) + within)
    batch.expanded_idx_mapping = torch.from_numpy(batch.idx_mapping_np.repeat(counts))
    batch.expanded_local_pos = torch.from_numpy(within.astype(np.int32))


def accept_drafts(output: SamplerOutput, batch: InputBatch) -> None:
    """Turn `output` from one row for each position into one for each request, cut at its first wrong draft."""
    samples = output.sampled_token_ids.numpy()[:, 0]
    inputs = batch.input_ids.numpy()[batch.logits_indices.numpy()]
    edges = batch.cu_num_logits_np
    tokens = np.zeros((batch.num_reqs, np.diff(edges).max()), np.int64)
    for i, (first, end) in enumerate(pairwise(edges)):
        tokens[i, : end - first] = samples[first:end]
        num_accepted = int(np.cumprod(samples[first : end - 1] == inputs[first + 1 : end]).sum())
        output.num_sampled.numpy()[i] += num_accepted
        output.num_rejected.numpy()[i] -= num_accepted
    output.sampled_token_ids = torch.from_numpy(tokens)
    if output.num_nans is not None:
        output.num_nans = torch.from_numpy(np.add.reduceat(output.num_nans.numpy(), edges[:-1]))
