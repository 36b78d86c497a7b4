"""A cluster with no Ray for the console: one engine with a tiny random model, and a real workflow worker.

The workflows' agents get their answers from a script.
"""

import asyncio
from contextlib import contextmanager
from types import SimpleNamespace

from anyio.from_thread import start_blocking_portal
from local_cluster import LocalCluster
from scripted_model import ScriptedModel

from memplane.actors.worker import WorkflowWorker
from memplane.agents.standalone import standalone


class WorkerHandle:
    """Calls the worker as an actor's handle would. The worker has an event loop of its own."""

    def __init__(self):
        self.portal = None
        self.target = None

    def __getattr__(self, name):
        def remote(*arguments):
            return asyncio.wrap_future(self.portal.start_task_soon(getattr(self.target, name), *arguments))

        return SimpleNamespace(remote=remote)


class ConsoleCluster(LocalCluster):
    def __enter__(self):
        self.worker = WorkerHandle()
        self.model = ScriptedModel()
        super().__enter__()
        try:
            portal = self._stack.enter_context(start_blocking_portal())
            service = self._stack.enter_context(portal.wrap_async_context_manager(standalone(self.config, self.model)))
        except BaseException:
            self._stack.close()
            raise
        self.worker.portal = portal
        self.worker.target = WorkflowWorker(service)
        return self

    @contextmanager
    def frozen(self, path="/v1/"):
        """The ingress takes requests for these paths, and answers only afterwards. Yields the paths that it holds."""
        listener = self.ingress.listener
        app = listener._app
        thawed = asyncio.Event()
        held = []

        async def late(scope, receive, send):
            async def send_late(message):
                held.append(scope["path"])
                await thawed.wait()
                await send(message)

            await app(scope, receive, send_late if scope["path"].startswith(path) else send)

        listener._app = late
        try:
            yield held
        finally:
            listener._app = app
            self.call(thawed.set)

    @contextmanager
    def stopped(self):
        """Nothing listens on its port. Afterwards a new ingress does, which knows no earlier request."""
        (name,) = self.ingresses
        self.remove_ingress(name)
        try:
            yield
        finally:
            self.ingress = self.run(self._start_ingress(f"{name}-again", self.config))
