"""Starts vLLM's engines from a process that has imported vLLM already, which saves ten seconds or more for each."""

import os
from multiprocessing.context import ForkServerContext, ForkServerProcess
from multiprocessing.reduction import DupFd
from unittest.mock import patch


class _Process(ForkServerProcess):
    """Like a spawned process, it has its parent's present variables and streams, and not the fork server's."""

    def __getstate__(self):
        return vars(self) | {"_environment": dict(os.environ), "_streams": {number: DupFd(number) for number in (1, 2)}}

    def run(self):
        os.environ.clear()
        os.environ.update(self._environment)
        for number, stream in self._streams.items():
            os.dup2(stream.detach(), number)
        super().run()


class _Context(ForkServerContext):
    Process = _Process


def forked_engines():
    """Engines that start in this block are forked. `engine_imports` has what they begin with."""
    context = _Context()
    context.set_forkserver_preload(["engine_imports"])
    return patch("vllm.v1.engine.utils.get_mp_context", lambda: context)
