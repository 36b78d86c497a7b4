from types import SimpleNamespace

import pytest
import torch
from kernel_cases import needs_gpu, run_apart

from memplane.kernels.decode_attention import AttentionGate, Batch, Scales, decode_attention
from memplane.kernels.paged_attention import Scoring, paged_attention_reference


def make_case(requests, heads=(2, 3), size=20, block=7, window=11, sinks=4, dtype=torch.float32, device="cpu"):
    """Each request is (new tokens, length, is local). All KV that no request may read is NaN."""
    torch.manual_seed(0)
    counts, lengths, gates = map(torch.tensor, zip(*requests, strict=True))
    width = -(-int(lengths.max()) // block)
    blocks = torch.randperm(len(requests) * width).view(-1, width)
    cache = torch.full((blocks.numel(), 2, block, heads[0], 2 * size), torch.nan)[:, 1].transpose(1, 2)
    recalled = torch.zeros(len(requests), 7, dtype=torch.int32)
    for row, length, is_local, listed in zip(blocks, lengths, gates, recalled, strict=True):
        seen, places = torch.arange(length), sinks + torch.randperm(max(length - window - sinks, 0))[:6]
        listed[0], listed[1 : 1 + len(places)] = len(places), places
        seen = torch.cat([seen[(seen < sinks) | (seen >= length - window)], places]) if is_local else seen
        cache[row[seen // block], :, seen % block] = torch.randn(len(seen), heads[0], 2 * size)
    query = torch.randn(int(counts.sum()), heads[0] * heads[1] + 1, size).to(device, dtype)[:, 1:]
    starts = torch.cat([counts.new_zeros(1), counts.cumsum(0)])
    batch = Batch(*(each.to(device, torch.int32) for each in (starts, lengths, blocks)))
    return (
        query,
        cache.to(device, dtype),
        batch,
        AttentionGate(gates.to(device, torch.int8), window, sinks, recalled.to(device)),
    )


def attend(kernel, query, cache, batch, gate, scales=None, only_local=False):
    out = torch.full_like(query, 7)
    kernel(query, cache, batch, gate, scales or Scales(0.3), out, only_local)
    return out


def test_the_reference_is_plain_attention_for_a_full_request():
    query, cache, batch, gate = make_case([(1, 90, False)])
    expected = paged_attention_reference(query, cache, batch.blocks_RB[0].long(), 90, Scoring(0.3))
    torch.testing.assert_close(attend(decode_attention, query, cache, batch, gate), expected)


def compare_triton_with_torch(device):
    from memplane.engine.on_demand.gated_forward import GatedForward
    from memplane.kernels.decode_attention_triton import decode_attention as kernel

    mixed = [(1, 700, False), (1, 700, True), (3, 40, False), (1, 1, True), (1, 15, True), (1, 16, True), (0, 0, False)]
    for requests, shape, tolerance in [
        (mixed, {}, 1e-5),
        ([(1, 900, True), (1, 257, False)], {"heads": (1, 1), "size": 3, "block": 1, "window": 600, "sinks": 0}, 1e-5),
        ([(1, 300, True)], {"heads": (1, 17), "size": 80, "block": 16, "dtype": torch.float16}, 4e-3),
        # The interpreter cannot multiply bfloat16.
        *[([(1, 33000, False), *mixed], {"size": 128, "block": 64, "dtype": torch.bfloat16}, 3e-2)]
        * (device == "cuda"),
    ]:
        case = make_case(requests, device=device, **shape)
        for only_local in (False, True):
            expected, result = (attend(each, *case, only_local=only_local) for each in (decode_attention, kernel))
            torch.testing.assert_close(result, expected, atol=tolerance, rtol=0)

    # An FP8 cache and query, reached as vLLM's attention layer reaches them, in a step with a prefill.
    query, cache, batch, gate = make_case(mixed[:3], dtype=torch.float16, device=device)
    query, cache = query.to(torch.float8_e4m3fn), (cache * 9).to(torch.float8_e4m3fn)
    layer = SimpleNamespace(
        **{f"_{k}_scale": torch.tensor(v, device=device) for k, v in {"q": 2.0, "k": 0.1, "v": 0.2}.items()}
    )
    scales = Scales(0.3, layer._k_scale, layer._v_scale)
    forward = GatedForward(SimpleNamespace(scale=0.3, forward=lambda *_, output: output.fill_(7)), gate, lambda: True)
    for longest in (3, 1):
        step = dict(zip(("query_start_loc", "seq_lens", "block_table"), batch, strict=True), max_query_len=longest)
        out = torch.full(query.shape, 7 * (longest == 1), dtype=torch.float16, device=device)
        forward(layer, query, None, None, cache.view(torch.uint8), SimpleNamespace(**step), output=out)
        expected = attend(decode_attention, query.half() * 2, cache.float(), batch, gate, scales, longest > 1)
        torch.testing.assert_close(out, expected, atol=1e-2, rtol=0)


@pytest.mark.slow
def test_the_triton_kernel_matches_torch_in_the_interpreter(tmp_path):
    run_apart(__file__, "compare_triton_with_torch('cpu')", tmp_path, interpret=True)


@needs_gpu
def test_the_triton_kernel_matches_torch_on_a_gpu():
    compare_triton_with_torch("cuda")


@needs_gpu
def test_a_cuda_graph_reads_gates_and_lengths_anew():
    from memplane.kernels.decode_attention_triton import decode_attention as kernel

    query, cache, batch, gate = case = make_case([(1, 900, False), (1, 500, False)], device="cuda")
    out = attend(kernel, *case)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        kernel(query, cache, batch, gate, Scales(0.3), out, False)
    gate.is_local_R[0], batch.lengths_R[1] = 1, 300
    graph.replay()
    torch.testing.assert_close(out, attend(decode_attention, *case), atol=1e-5, rtol=0)
