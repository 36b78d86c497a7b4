"""A vLLM platform that runs the CUDA wheel on a CPU, with torch in place of the compiled CPU kernels."""

import gc
import os
import sys
from typing import TYPE_CHECKING, Any

import torch
from vllm.platforms.cpu import CpuPlatform

# vLLM imports this module while it is still importing itself, so the rest of vLLM is imported inside the methods.
if TYPE_CHECKING:
    from vllm.config import VllmConfig

# After a prefix hit the tokens past the last whole block are computed again, so small blocks make quick hits.
DEFAULT_BLOCK_TOKENS = 32

gc.set_threshold(100_000)  # At the default, collections take a fifth of the time that vLLM needs to import itself.


class TorchCpuPlatform(CpuPlatform):
    simple_compile_backend = "eager"

    @classmethod
    def uses_standalone_cpu_model_runner(cls) -> bool:
        return True

    @classmethod
    def opaque_attention_op(cls) -> bool:
        return False  # Nothing is compiled, so attention need not go through torch's dispatcher.

    @classmethod
    def import_kernels(cls) -> None:
        from memplane.engine.cpu import batch_ops, expert_ops, sampling_ops

        for op in (*batch_ops.OPS, *expert_ops.OPS, *sampling_ops.OPS):
            setattr(torch.ops._C, op.__name__, op)
        _forget_triton()

    @classmethod
    def register_triton_kernel_overrides(cls) -> None:
        # Each worker calls this before it builds its model. `import_kernels` is too early to import vLLM's layers.
        from memplane.engine.cpu.recurrent import register_layers

        register_layers()

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: "VllmConfig") -> None:
        from vllm.config import CompilationMode, CUDAGraphMode

        from memplane.engine.cpu.limits import refuse_unsupported

        refuse_unsupported(vllm_config)
        if vllm_config.model_config is not None:
            vllm_config.model_config.enforce_eager = True
        vllm_config.compilation_config.mode = CompilationMode.NONE
        vllm_config.compilation_config.cudagraph_mode = CUDAGraphMode.NONE
        vllm_config.compilation_config.custom_ops = ["none"]  # Every layer takes its plain torch path.
        vllm_config.kernel_config.enable_jit_warmup = False

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        # CpuPlatform's version is left out: it demands triton-cpu, and moves even a lone worker to a process of its
        # own in order to pin it to the first cores, which every engine on the node would then share.
        vllm_config.scheduler_config.async_scheduling = False
        vllm_config.compilation_config.cudagraph_capture_sizes = []
        vllm_config.profiler_config.torch_profiler_dump_cuda_time_total = False
        if vllm_config.parallel_config.worker_cls == "auto":
            vllm_config.parallel_config.worker_cls = "memplane.engine.cpu.worker.TorchCpuWorker"

        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"  # OpenMP's threads do not survive a fork.
        os.environ["VLLM_DISABLE_SHARED_EXPERTS_STREAM"] = "1"
        os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
        if vllm_config.parallel_config.nnodes == 1 and vllm_config.parallel_config.data_parallel_size == 1:
            # Gloo listens even in a group of one, by default on the address of the host's name.
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: "VllmConfig") -> None:
        from memplane.engine.cpu.attention import TorchAttentionBackend
        from memplane.engine.cpu.recurrent import refuse_other_layers

        refuse_other_layers(vllm_config)
        if not vllm_config.cache_config.user_specified_block_size:
            vllm_config.cache_config.block_size = DEFAULT_BLOCK_TOKENS
        if vllm_config.model_config is not None and vllm_config.model_config.is_hybrid:
            # Blocks grow to the first multiple of their size at which a layer's KV takes as many bytes as a state.
            # A pipeline stage with no attention layer must do so too.
            cls._align_hybrid_block_size(vllm_config, TorchAttentionBackend)

    @classmethod
    def get_attn_backend_cls(
        cls, selected_backend: Any, attn_selector_config: Any, num_heads: int | None = None
    ) -> str:
        from memplane.engine.cpu.limits import refuse_unsupported_attention

        refuse_unsupported_attention(attn_selector_config)
        if attn_selector_config.use_mla:
            return "memplane.engine.cpu.latent_attention.TorchLatentBackend"
        return "memplane.engine.cpu.attention.TorchAttentionBackend"

    @classmethod
    def validate_request(cls, processed_inputs: Any, params: Any) -> None:
        from memplane.engine.cpu.limits import refuse_oversized_sampling

        refuse_oversized_sampling(params)


def _forget_triton() -> None:
    """Make vLLM take its paths without Triton.

    It reads an empty CUDA_VISIBLE_DEVICES as a GPU still to be assigned and leaves Triton on, and then the first
    request with top_k or top_p kills the engine. Modules hold their own copies of the flag.
    """
    import vllm.triton_utils  # noqa: F401

    for name, module in list(sys.modules.items()):
        if name.startswith("vllm.") and "HAS_TRITON" in vars(module):
            vars(module)["HAS_TRITON"] = False
