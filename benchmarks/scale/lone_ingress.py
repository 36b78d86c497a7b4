"""A real ingress in a process of its own, set up as its deployment does but with no Ray. It tells what it has used."""

import asyncio
import resource
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from multiprocessing.connection import Connection as Pipe
from typing import Any, NamedTuple

import psutil
import uvloop

from memplane.actors.json_logs import log_as_json
from memplane.actors.quick_start import long_lived_objects
from memplane.cluster.config.schema import Config
from memplane.cluster.peers import Peers
from memplane.cluster.routing.router import Router
from memplane.engine.channel.messages import Generation
from memplane.kvpool.client import Shards
from memplane.wire.frames import Address
from memplane.wire.members import Members

USUAL_OPEN_FILES = 1024  # The soft limit with which most systems start a process.


class Usage(NamedTuple):
    time_s: float
    cpu_s: float
    """Of all its threads."""
    deciding_s: float
    """Of that, in the router and in hashing prompts."""
    resident_bytes: int
    num_replicas: int
    """That answer."""
    num_view_keys: int


@dataclass
class _Directory:
    secret: bytes
    addresses: Mapping[str, Address] = field(default_factory=dict)

    def nodes(self) -> list[str]:
        return list(self.addresses)

    def address(self, node: str) -> Address:
        return self.addresses[node]


class _Stopwatch:
    """The CPU time spent in some functions, which may call each other."""

    def __init__(self) -> None:
        self.total_s = 0.0

    def around(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: Any, **options: Any) -> Any:
            offset_s = self.total_s - time.thread_time()
            result = function(*arguments, **options)
            self.total_s = offset_s + time.thread_time()
            return result

        return timed


def serve(pipe: Pipe, secret: bytes, config: Config) -> None:
    """Each message on `pipe` is a new fleet, as its replicas and shards, or None. The answer is a Usage."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(USUAL_OPEN_FILES, most_files), most_files))
    log_as_json()
    stopwatch = _Stopwatch()
    for owner, name in ((Router, "assign"), (Generation, "chunk_keys")):
        setattr(owner, name, stopwatch.around(getattr(owner, name)))

    async def run() -> None:
        directory = _Directory(secret)
        replicas = Members(secret)
        with long_lived_objects():
            from memplane.cluster.http.ingress import Ingress

            peers = Peers([replicas], Shards(directory), Members(secret), Members(secret))
            ingress = Ingress("ingress", config, peers, None)
            await ingress.start()

        reader = ThreadPoolExecutor(1)
        while True:
            if fleet := await asyncio.get_running_loop().run_in_executor(reader, pipe.recv):
                running, directory.addresses = fleet
                replicas.update(running)
            num_replicas = ingress._models[0].router.totals.num_replicas
            num_keys = len(ingress._shards.view.holders)
            resident = psutil.Process().memory_info().rss
            pipe.send(Usage(time.monotonic(), time.process_time(), stopwatch.total_s, resident, num_replicas, num_keys))

    uvloop.run(run())
