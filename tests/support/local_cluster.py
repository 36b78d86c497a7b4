"""A cluster with no Ray: real ingresses, replicas, upkeep and shard on one event loop of the test's own process."""

import asyncio
import multiprocessing
import threading
import uuid
from contextlib import ExitStack
from types import SimpleNamespace
from unittest.mock import patch

from live_cluster import Cluster
from ray.serve.exceptions import RayServeException

from memplane.cluster.config.file import load_config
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
    def __enter__(self):
        self.config = load_config(self.folder / "memplane.yaml")
        self.servers, self.replica_servers = {}, {}
        with ExitStack() as stack:
            self.pool = stack.enter_context(StandaloneShard(self.config.pool, self.folder, NODE))
            self._loop = asyncio.new_event_loop()
            thread = threading.Thread(target=self._loop.run_forever, daemon=True)
            thread.start()
            stack.callback(thread.join)
            stack.callback(self._loop.call_soon_threadsafe, self._loop.stop)
            stack.callback(lambda: self.run(self._stop()))
            # vLLM's engine is a child process. Forked from one that has imported vLLM, it starts in a few seconds.
            context = multiprocessing.get_context("forkserver")
            context.set_forkserver_preload(["engine_imports"])
            with patch("vllm.v1.engine.utils.get_mp_context", lambda: context):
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

    async def _start(self):
        from memplane.cluster.http.ingress import Ingress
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
        self.ingress = Ingress("ingress", config, peers, NoWorkers())
        await self.ingress.start()
        await self._join(peers.ingresses, "ingress", lambda _: self.ingress.service)

    async def _join(self, members, name, accept):
        self.servers[name] = await Server(SECRET, accept).listen("127.0.0.1")
        members.update({**members.running, name: Member(NODE, self.servers[name].address)})

    async def _stop(self):
        self.http.close()
        if hasattr(getattr(self, "ingress", None), "listener"):
            await self.ingress.listener.stop()
        for server in self.servers.values():
            server.close()
        await asyncio.gather(*(asyncio.to_thread(each.engine.close) for each in self.replica_servers.values()))
        for task in asyncio.all_tasks() - {asyncio.current_task()}:
            task.cancel()
        await asyncio.sleep(0.1)
