"""Accepts all the connections that wait, and not one in each turn of the event loop as uvloop does.

One at a time, a burst's requests reach an engine in single file, and it spends a step on each.
"""

import asyncio
import logging
import socket
from collections.abc import Callable

logger = logging.getLogger(__name__)
MAX_ACCEPTS_PER_TURN = 64  # Streams wait for the turn to end.
RETRY_S = 1.0


class Acceptor:
    def __init__(self, listening: socket.socket, new_protocol: Callable[[], asyncio.Protocol]) -> None:
        """Call on the event loop. It begins at once."""
        self._loop = asyncio.get_running_loop()
        self._listening = listening
        self._new_protocol = new_protocol
        self._connecting: set[asyncio.Task[object]] = set()
        self._retry: asyncio.TimerHandle | None = None
        listening.setblocking(False)
        self._watch()

    async def close(self) -> None:
        """Returns once each accepted connection has its protocol."""
        self._accept()  # Closing resets those that wait.
        if self._retry:
            self._retry.cancel()
        self._loop.remove_reader(self._listening)
        self._listening.close()
        await asyncio.gather(*self._connecting, return_exceptions=True)

    def _watch(self) -> None:
        self._loop.add_reader(self._listening, self._accept)

    def _accept(self) -> None:
        for _ in range(MAX_ACCEPTS_PER_TURN):
            try:
                accepted, _ = self._listening.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError as error:  # The socket stays readable, so the loop would spin.
                logger.warning("New connections must wait: %s.", error.strerror)
                self._loop.remove_reader(self._listening)
                self._retry = self._loop.call_later(RETRY_S, self._watch)
                return
            task = asyncio.create_task(self._loop.connect_accepted_socket(self._new_protocol, accepted))
            self._connecting.add(task)
            task.add_done_callback(self._connecting.discard)
