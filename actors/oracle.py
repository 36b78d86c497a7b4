"""The oracle's actor. Each worker has one beside it, which Ray restarts if it dies.

They talk over a Unix socket: a Ray call with these arguments takes 2 ms, and a verdict 0.3.
"""

import asyncio
import itertools
import pickle
import secrets
import signal
import socket
from contextlib import suppress
from typing import NoReturn

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from memplane.agents.authority.scope import Denial, Grant
from memplane.agents.config import WorkflowsConfig
from memplane.agents.workflow import Call, Owner

MAX_CPU_S = 1.0  # For one call. Others wait behind it.
_SIZE_BYTES = 4


def _give_up(*_: object) -> NoReturn:
    raise Denial(f"Checking the call takes more than {MAX_CPU_S:g} s. Send smaller arguments.")


class OracleActor:
    def __init__(self, config: WorkflowsConfig) -> None:
        from memplane.agents.authority.oracle import Oracle
        from memplane.agents.ledger.reader import LedgerReader
        from memplane.storage.database import connect

        self._oracle = Oracle(config, LedgerReader(connect(config.database_target, config.connections_each)))
        signal.signal(signal.SIGVTALRM, _give_up)

    def serve(self, address: str, secret: bytes) -> None:
        """Until the worker is gone."""
        with socket.socket(socket.AF_UNIX) as link, link.makefile("rb") as questions, suppress(EOFError, OSError):
            link.connect(address)
            link.sendall(secret)
            while True:
                number, question = pickle.load(questions)
                answer = pickle.dumps((number, self._judge(*question)))
                link.sendall(len(answer).to_bytes(_SIZE_BYTES) + answer)

    def _judge(self, owner: Owner, signed_scope: str, call: Call, untrusted: bool) -> Grant | Exception:
        try:
            signal.setitimer(signal.ITIMER_VIRTUAL, MAX_CPU_S)
            try:
                grant = self._oracle.judge(owner, signed_scope, call, untrusted)
            finally:
                left_s, _ = signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            return grant if left_s else _give_up()  # The validator may have taken the signal's Denial for a mismatch.
        except Denial as denial:
            return denial
        except Exception as error:  # noqa: BLE001 - The gate logs it, and denies the call.
            return RuntimeError(repr(error))


class RemoteOracle:
    """The actor ends with this object's process, so none outlives the rules that it was given."""

    def __init__(self, config: WorkflowsConfig) -> None:
        self._numbers = itertools.count()
        self._secret = secrets.token_bytes(32)
        self._unanswered: dict[int, tuple[bytes, asyncio.Future[Grant | Exception]]] = {}
        self._writer: asyncio.StreamWriter | None = None
        self._has_connected = asyncio.Event()
        self._address = f"\0memplane-oracle-{secrets.token_hex(8)}"  # Abstract, so a killed worker leaves no file.
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        options = {"max_restarts": -1, "max_task_retries": -1, "num_cpus": 0, "enable_task_events": False}
        self._actor = ray.remote(OracleActor).options(scheduling_strategy=here, **options).remote(config)

    async def start(self) -> None:
        await self._actor.__ray_ready__.remote()
        self._server = await asyncio.start_unix_server(self._listen, self._address)
        self._serving = self._actor.serve.remote(self._address, self._secret)
        await self._has_connected.wait()

    async def __call__(self, owner: Owner, signed_scope: str, call: Call, untrusted: bool) -> Grant:
        """It waits for as long as the actor is away. The gate has the deadline."""
        number = next(self._numbers)
        question = pickle.dumps((number, (owner, signed_scope, call, untrusted)))
        answer = asyncio.get_running_loop().create_future()
        self._unanswered[number] = question, answer
        try:
            if self._writer and not self._writer.is_closing():
                self._writer.write(question)
            if isinstance(verdict := await answer, Exception):
                raise verdict
            return verdict
        finally:
            del self._unanswered[number]

    async def _listen(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(asyncio.IncompleteReadError, OSError, asyncio.CancelledError):
            if secrets.compare_digest(await reader.readexactly(len(self._secret)), self._secret):
                self._writer = writer
                self._has_connected.set()
                for question, _ in self._unanswered.values():
                    writer.write(question)
                while True:
                    size = int.from_bytes(await reader.readexactly(_SIZE_BYTES))
                    number, verdict = pickle.loads(await reader.readexactly(size))
                    if number in self._unanswered and not (answer := self._unanswered[number][1]).done():
                        answer.set_result(verdict)
        writer.close()
