"""Lets an engine go on with a reply that another began. To vLLM, it is a request that has been preempted once.

So lengths, penalties and seeded sampling count the earlier tokens as the reply's, and not as the prompt's.
"""

from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request, RequestStatus

from memplane.engine.connector.options import options_of

_unblock = Scheduler._handle_blocked_waiting_request


def take_over(request: Request) -> None:
    """Call before the request is queued."""
    if reply := options_of(request).reply:
        request.append_output_token_ids(list(reply))
        request.num_preemptions = 1


def _unblock_and_advance_grammar(scheduler: Scheduler, request: Request) -> bool:
    was_compiling = request.status == RequestStatus.WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR
    is_ready: bool = _unblock(scheduler, request)
    if was_compiling and is_ready and request.num_output_tokens:
        scheduler.structured_output_manager.accept_tokens(request, list(request.output_token_ids))
    return is_ready


Scheduler._handle_blocked_waiting_request = _unblock_and_advance_grammar
