"""What every engine's process would import for itself."""

import vllm.model_executor.models.mistral
import vllm.model_executor.models.transformers
import vllm.v1.engine.core
import vllm.v1.worker.cpu.standalone_model_runner  # noqa: F401

import memplane.engine.connector.pool_connector
import memplane.engine.cpu.worker  # noqa: F401
