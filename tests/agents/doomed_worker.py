"""A worker that signals itself at one boundary: `doomed_worker.py SIGNAL before|after METHOD`, job on stdin."""

import asyncio
import os
import pickle
import signal
import sys

from memplane.agents.authority.gate import Checkpoint
from memplane.agents.durable import Durable
from memplane.agents.ledger.effects import Effects
from memplane.agents.ledger.workflows import Workflows
from memplane.agents.standalone import standalone
from memplane.agents.tools.toolbox import Toolbox

name, when, method = sys.argv[1:]
(kind,) = [each for each in (Checkpoint, Durable, Effects, Toolbox, Workflows) if hasattr(each, method)]
original = getattr(kind, method)


def strike(now):
    if now == when:
        setattr(kind, method, original)
        os.kill(os.getpid(), getattr(signal, name))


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


async def main(config, model, submission):
    async with standalone(config, model) as service:
        await service.submit("acme", "app", submission, None)
        await asyncio.sleep(120)


setattr(kind, method, doomed)
asyncio.run(main(*pickle.load(sys.stdin.buffer)))
