"""What a message between two of a cluster's processes costs."""

import asyncio
import secrets
import time

from memplane.engine.channel.messages import Heartbeat
from memplane.wire.client import connect
from memplane.wire.methods import exposed
from memplane.wire.server import Server

NUM_CALLS = 5000


class _Echo:
    def __init__(self, reply: Heartbeat) -> None:
        self._reply = reply

    @exposed
    def heartbeat(self) -> Heartbeat:
        return self._reply


def call_cpu_s(reply: Heartbeat) -> float:
    """For one call over loopback, at both its ends."""

    async def call_many() -> float:
        secret = secrets.token_bytes(32)
        server = await Server(secret, lambda _: _Echo(reply)).listen("127.0.0.1")
        connection = await connect(server.address, secret)
        started_s = time.thread_time()
        for _ in range(NUM_CALLS):
            await connection.call(_Echo.heartbeat)
        server.close()
        return (time.thread_time() - started_s) / NUM_CALLS

    return asyncio.run(call_many())
