"""Lets vLLM's own OffloadingConnector run on a CPU, as a peer for `bench peers`. memplane does not serve with it.

vLLM loads it through `spec_module_path`. Only the copy is ours: the scheduler, the manager and the policy are vLLM's.
"""

import ctypes
import time

import numpy as np
from vllm.v1.kv_offload.base import CanonicalKVCaches, DevicePointers, OffloadingWorker, TransferResult
from vllm.v1.kv_offload.cpu.common import CPULoadStoreSpec
from vllm.v1.kv_offload.cpu.spec import CPUOffloadingSpec
from vllm.v1.kv_offload.pointer_utils import iter_pointer_groups

from memplane.kernels.block_layout import Runs


class MemmoveOffloadingSpec(CPUOffloadingSpec):
    def get_worker(self, kv_caches: CanonicalKVCaches) -> OffloadingWorker:
        return MemmoveWorker(kv_caches, self.blocks_per_chunk, self.num_chunks)


class MemmoveWorker(OffloadingWorker):
    """Copies on the engine's thread, so a job is done when it is submitted.

    A CPU has no DMA engine to overlap with, and the engines fill every core. Another thread would do the same work,
    contend for the GIL, and report it a step later.
    """

    def __init__(self, kv_caches: CanonicalKVCaches, blocks_per_chunk: int, num_chunks: int) -> None:
        self._group_refs = kv_caches.group_data_refs
        self._blocks_per_chunk = blocks_per_chunk
        # One array for each of the engine's tensors, so that neighbouring blocks move in one call. Filling them
        # faults their pages in before any request, as pinning does on a GPU.
        self._tiers = [
            np.full((num_chunks * blocks_per_chunk, tensor.page_size_bytes), 0, np.uint8)
            for tensor in kv_caches.tensors
        ]
        self._finished: list[TransferResult] = []

    def submit_store(self, job_id: int, device_ptrs: DevicePointers, dst_spec: CPULoadStoreSpec) -> bool:
        self._copy(job_id, self._load_runs(dst_spec, device_ptrs).reversed())
        return True

    def submit_load(
        self, job_id: int, src_spec: CPULoadStoreSpec, device_ptrs: DevicePointers, expedited: bool = False
    ) -> bool:
        self._copy(job_id, self._load_runs(src_spec, device_ptrs))
        return True

    def get_finished(self) -> list[TransferResult]:
        finished = self._finished
        self._finished = []
        return finished

    def wait(self, job_ids: set[int]) -> None:
        """No job is ever under way."""

    def _load_runs(self, chunks: CPULoadStoreSpec, blocks: DevicePointers) -> Runs:
        """In vLLM's order: by cache group, then by layer, then by block."""
        sources = np.empty(len(blocks.ptrs), np.int64)
        first_chunk = 0
        for group in iter_pointer_groups(blocks, self._blocks_per_chunk):
            chunk_ids = chunks.chunk_ids[first_chunk : first_chunk + group.n_chunks].astype(np.int64)
            first_chunk += group.n_chunks
            chunk_rows = chunk_ids[:, None] * self._blocks_per_chunk + np.arange(self._blocks_per_chunk)
            rows = chunk_rows.ravel()[group.skip : group.skip + group.group_size]
            for index, ref in enumerate(self._group_refs[group.group_idx]):
                tier = self._tiers[ref.tensor_idx]
                start = group.dev_ptr_offset + index * group.group_size
                sources[start : start + group.group_size] = tier.ctypes.data + rows * tier.strides[0]
        return Runs(sources, blocks.ptrs.astype(np.int64), blocks.sizes.astype(np.int64))

    def _copy(self, job_id: int, runs: Runs) -> None:
        started_s = time.perf_counter()
        if len(runs.sizes):
            for source, target, size in zip(*(column.tolist() for column in runs.merged()), strict=True):
                ctypes.memmove(target, source, size)
        self._finished.append(TransferResult(job_id, True, int(runs.sizes.sum()), time.perf_counter() - started_s))
