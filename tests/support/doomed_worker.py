"""A worker in a process of its own, which signals itself at one boundary."""

import asyncio
import multiprocessing
import signal
from contextlib import contextmanager

from memplane.agents.authority.gate import Authorizer
from memplane.agents.durable import DurableRuns
from memplane.agents.ledger.effects import Effects
from memplane.agents.ledger.workflows import Workflows
from memplane.agents.standalone import standalone
from memplane.agents.tools.toolbox import Toolbox
from memplane.agents.workflow import Submission


@contextmanager
def doomed_worker(config, fate, model=None, **fields):
    """`fate` is `SIGNAL before|after METHOD`. The fields are those of the one workflow that it submits."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["memplane.agents.standalone", "psycopg"])
    submission = Submission(template="refund", parameters={"customer": "ann"}, **fields)
    process = context.Process(target=_work, args=(fate, config, model, submission))
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def _work(fate, config, model, submission):
    async def main():
        async with standalone(config, model) as service:
            await service.submit("acme", "app", submission, None)
            await asyncio.sleep(120)

    _doom(*fate.split())
    asyncio.run(main())


def _doom(name, when, method):
    (kind,) = [each for each in (Authorizer, DurableRuns, Effects, Toolbox, Workflows) if hasattr(each, method)]
    original = getattr(kind, method)

    def strike(now):
        if now == when:
            setattr(kind, method, original)
            signal.raise_signal(getattr(signal, name))  # At this thread, so that it goes not one line further.

    def doomed(*arguments):
        strike("before")
        result = original(*arguments)
        if not asyncio.iscoroutine(result):
            strike("after")
            return result

        async def finish():
            value = await result
            strike("after")
            return value

        return finish()

    setattr(kind, method, doomed)
