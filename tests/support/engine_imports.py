"""What every engine's process would import for itself. Only the fork server of `forked_engines` imports this."""

import gc
import multiprocessing
from functools import partial, partialmethod

import pytest  # noqa: F401 - The workers' extensions in this folder import it.
import vllm.model_executor.models.mistral
import vllm.model_executor.models.transformers
import vllm.v1.engine.core
import vllm.v1.worker.cpu.standalone_model_runner
from vllm.distributed.device_communicators.shm_broadcast import SpinCondition
from vllm.v1.executor import multiproc_executor

import memplane.engine.connector.pool_connector
import memplane.engine.cpu.recurrent
import memplane.engine.cpu.worker
import memplane.kernels.decode_attention_numba

vllm.model_executor.layers.quantization.get_quantization_config("fp8")  # It imports every method.

# An engine forks its workers too. That is safe because the tests give OpenMP no threads.
multiproc_executor.get_mp_context = partial(multiprocessing.get_context, "fork")
# By default each of them spins for a second after every step, on cores that the next engine needs.
SpinCondition.__init__ = partialmethod(SpinCondition.__init__, busy_loop_s=0.005)
# A stop waits for each of Gloo's threads to wake in turn, which at the usual slack takes four seconds.
memplane.engine.cpu.worker._TIMER_SLACK_NS //= 10

gc.freeze()  # A start collects garbage several times.
