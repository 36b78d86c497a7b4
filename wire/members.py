"""The servers of one kind that are running, and a connection to each."""

import asyncio
import random
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

from memplane.wire.client import connect
from memplane.wire.connection import Connection
from memplane.wire.frames import Address

P = ParamSpec("P")
T = TypeVar("T")
RETRY_S = 0.25
LINGER_S = 130.0  # Longer than a drain.


class Member(NamedTuple):
    node: str
    address: Address
    http_port: int | None = None
    """Of an ingress that takes forwarded connections."""
    only_prefills: bool = False
    """Of a replica."""


class Members:
    """Whoever starts and watches those servers keeps this up to date."""

    def __init__(self, secret: bytes) -> None:
        self.secret = secret
        self.running: Mapping[str, Member] = {}
        self.listeners: list[Callable[[], object]] = []
        """Each is called after a change."""
        self._connections: dict[str, Connection] = {}
        self._connecting: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._notifier: asyncio.Task[None] | None = None

    def update(self, running: Mapping[str, Member]) -> None:
        """A connection to a server that has left stays open a while, so that it can answer what it has begun."""
        gone = [name for name in self._connecting if running.get(name) != self.running.get(name)]
        self.running = running
        for name in gone:
            del self._connecting[name]
            if connection := self._connections.pop(name, None):
                asyncio.get_running_loop().call_later(LINGER_S, connection.close)
        for listener in self.listeners:
            listener()

    def where(self, is_wanted: Callable[[Member], bool]) -> "Members":
        """Some of them, kept up to date."""
        some = Members(self.secret)

        def update() -> None:
            some.update({name: member for name, member in self.running.items() if is_wanted(member)})

        self.listeners.append(update)
        update()
        return some

    async def connection(self, name: str) -> Connection:
        """Raises ConnectionError."""
        member = self.running.get(name)
        if member is None:
            raise ConnectionError("it has left")
        async with self._connecting[name]:
            connection = self._connections.get(name)
            if connection is None or not connection.is_open:
                connection = await connect(member.address, self.secret)
                if name in self.running:
                    self._connections[name] = connection
                else:
                    asyncio.get_running_loop().call_later(LINGER_S, connection.close)
            return connection

    async def any_connection(self, patience_s: float) -> Connection:
        """It waits that long for one to start. Raises ConnectionError."""
        with suppress(TimeoutError):
            async with asyncio.timeout(patience_s):
                while True:
                    for name in random.sample(list(self.running), len(self.running)):
                        with suppress(ConnectionError):
                            return await self.connection(name)
                    await asyncio.sleep(RETRY_S)
        raise ConnectionError("none is running")

    def notify(self, method: Callable[Concatenate[Any, P], object], *args: P.args, **kwargs: P.kwargs) -> None:
        """Tell any one of them, if that can be done within a moment."""

        async def connect_and_notify() -> None:
            with suppress(ConnectionError):
                (await self.any_connection(1.0)).notify(method, *args, **kwargs)

        if connection := next((each for each in self._connections.values() if each.is_open), None):
            connection.notify(method, *args, **kwargs)
        elif self._notifier is None or self._notifier.done():
            self._notifier = asyncio.create_task(connect_and_notify())

    async def ask_all(self, ask: Callable[[Connection], Awaitable[T]], deadline_s: float) -> dict[str, T]:
        """The answers that come in time, by member."""
        answers: dict[str, T] = {}

        async def ask_one(name: str) -> None:
            with suppress(ConnectionError, TimeoutError):
                async with asyncio.timeout(deadline_s):
                    answers[name] = await ask(await self.connection(name))

        await asyncio.gather(*map(ask_one, self.running))
        return dict(sorted(answers.items()))
