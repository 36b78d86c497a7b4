"""A cluster with no Ray: real ingresses, replicas, upkeep and shard on one event loop of the test's own process."""

import asyncio
import threading
import uuid
from contextlib import ExitStack
from types import SimpleNamespace

from forked_engines import forked_engines
from live_cluster import Cluster, client_of_every_ingress
from ray.serve.exceptions import RayServeException

from memplane.cluster.config.file import load_config
from memplane.cluster.launch.preflight import free_port
from memplane.cluster.peers import Peers
from memplane.kvpool.client import Shards
from memplane.kvpool.standalone import StandaloneShard
from memplane.storage.database import open_database
from memplane.wire.members import Member, Members
from memplane.wire.server import Server

NODE, SECRET = "local", b"the cluster's secret"


class NoWorkers:
    def __getattr__(self, name):
        async def remote(*arguments):
            raise RayServeException("Workflows need Ray.")

        return SimpleNamespace(remote=remote)

    def broadcast(self, method):
        raise RayServeException("Workflows need Ray.")


class LocalCluster(Cluster):
    worker = NoWorkers()

    def __enter__(self):
        self.config = load_config(self.folder / "memplane.yaml")
        self.servers, self.replica_servers = {}, {}
        self.ingresses, is_shared = {}, bool(self.config.pool.shared)
        with ExitStack() as stack:
            self.pool = stack.enter_context(
                StandaloneShard(self.config.pool, self.folder, NODE, awaits_purges=is_shared)
            )
            self._loop = asyncio.new_event_loop()
            thread = threading.Thread(target=self._loop.run_forever, daemon=True)
            thread.start()
            stack.callback(thread.join)
            stack.callback(self._loop.call_soon_threadsafe, self._loop.stop)
            stack.callback(lambda: self.run(self._stop()))
            with forked_engines():
                self.run(self._start())
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error):
        self._stack.close()

    def run(self, work):
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    def call(self, function, *arguments):
        async def on_loop():
            return function(*arguments)

        return self.run(on_loop())

    def kill_shard(self):
        self.pool.restart()
        return self.shard()

    def add_ingress(self, name):
        """On a port of its own, unlike those of `http.replicas`. Returns a client of it alone."""
        http = self.config.http.model_copy(update={"port": free_port()})
        self.run(self._start_ingress(name, self.config.model_copy(update={"http": http})))
        return self._stack.enter_context(client_of_every_ingress(http.url, self.key))

    def kill_ingress(self, name):
        """It passes nothing on. It stays among the members until `remove_ingress`, as while Ray's head is away."""
        ingress = self.ingresses.pop(name)
        self.call(ingress.sync.close)
        self.call(self.servers[name].close)
        self.run(ingress.listener.stop())

    def remove_ingress(self, name):
        """One that still runs is then stopped, as Serve would retire it."""
        members = self.peers.ingresses
        self.call(members.update, {other: each for other, each in members.running.items() if other != name})
        if name in self.ingresses:
            self.run(self.ingresses[name].stop())
            self.kill_ingress(name)

    async def _start(self):
        from memplane.cluster.upkeep.service import Upkeep
        from memplane.engine.channel.engine import Engine
        from memplane.engine.channel.server import ReplicaServer

        config, shards = self.config, Shards(self.pool.directory)
        self.peers = peers = Peers([Members(SECRET) for _ in config.models], shards, Members(SECRET), Members(SECRET))
        for model, members in zip(config.models, peers.replicas, strict=True):
            for _ in range(model.replicas.min):
                engine, name = Engine(model, config.pool.codec, self.pool.local), uuid.uuid4().hex[:8]
                self.replica_servers[name] = ReplicaServer(name, model, engine, await engine.warm_up(NODE), shards)
                await self._join(members, name, self.replica_servers[name].accept)
        upkeep = Upkeep("upkeep", config, open_database(config.database_target), peers)
        await self._join(peers.upkeep, "upkeep", lambda _: upkeep)
        self.ingress = await self._start_ingress("ingress", config)
        for number in range(1, config.http.replicas):
            await self._start_ingress(f"ingress-{number}", config)

    async def _start_ingress(self, name, config):
        from memplane.cluster.http.ingress import Ingress

        ingress = Ingress(name, config, self.peers, self.worker)
        await ingress.start()
        self.ingresses[name] = ingress
        await self._join(self.peers.ingresses, name, lambda _: ingress.service)
        return ingress

    async def _join(self, members, name, accept):
        self.servers[name] = await Server(SECRET, accept).listen("127.0.0.1")
        members.update({**members.running, name: Member(NODE, self.servers[name].address)})

    async def _stop(self):
        self.http.close()
        for ingress in self.ingresses.values():
            await ingress.stop()
        for server in self.servers.values():
            server.close()
        await asyncio.gather(*(asyncio.to_thread(each.engine.close) for each in self.replica_servers.values()))
        for task in asyncio.all_tasks() - {asyncio.current_task()}:
            task.cancel()
        await asyncio.sleep(0.1)
