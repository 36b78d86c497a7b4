"""Gives each tenant threads of its own for compiling grammars. vLLM has one queue for all, and no hook for this."""

from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

from memplane.engine.connector.options import options_of
from memplane.wire.fair_threads import TENANT, FairThreads

_begin_compiling = StructuredOutputManager.grammar_init


def share_grammar_threads() -> None:
    """Call in the engine's process."""
    StructuredOutputManager.grammar_init = _begin_for_tenant


def _begin_for_tenant(manager: StructuredOutputManager, request: Request) -> None:
    threads = getattr(manager, "executor", None)
    if threads and not isinstance(threads, FairThreads):
        manager.executor = FairThreads("grammars", threads._max_workers)
    TENANT.set(options_of(request).tenant)
    _begin_compiling(manager, request)
