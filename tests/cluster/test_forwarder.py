"""A node with no ingress, before a real listener that stands for one on another node."""

import asyncio

import httpx
from starlette.responses import PlainTextResponse

from memplane.cluster.config.schema import HttpConfig
from memplane.cluster.http.forwarder import Forwarder
from memplane.cluster.http.listener import Listener
from memplane.cluster.launch.preflight import free_port
from memplane.wire.frames import Address
from memplane.wire.members import Member, Members


def test_requests_wait_for_an_ingress_a_drain_lets_them_end_and_a_local_ingress_takes_the_port(monkeypatch):
    monkeypatch.setattr("memplane.cluster.http.forwarder.NOTICE_S", 1)

    async def run():
        began, may_end = asyncio.Event(), asyncio.Event()

        async def app(scope, receive, send):
            began.set()
            await may_end.wait()
            await PlainTextResponse(scope["path"])(scope, receive, send)

        async def is_listening():
            await asyncio.sleep(0.05)
            try:
                return (await client.get("/-/healthz")).is_success
            except httpx.ConnectError:
                return False

        http, ingresses = HttpConfig(port=free_port()), Members(b"")
        forwarder, listener = (
            Forwarder(http, "here", ingresses),
            Listener(app, HttpConfig(port=free_port()), "127.0.0.1"),
        )
        await listener.start()
        member = Member("there", Address("127.0.0.1", 1), listener.forwarding_port)
        async with httpx.AsyncClient(base_url=http.url, trust_env=False, timeout=30) as client:
            ingresses.update({"a": member._replace(node="here")})
            assert not await is_listening()
            ingresses.update({})
            assert await is_listening()
            reply = asyncio.create_task(client.get("/v1/models"))
            assert await is_listening() and not reply.done()
            ingresses.update({"b": member})
            await began.wait()
            drain = asyncio.create_task(forwarder.drain())
            await asyncio.sleep(0)
            assert (await client.get("/-/healthz")).status_code == 503
            latecomer = asyncio.create_task(client.get("/late"))
            await asyncio.sleep(1.1)
            assert not await is_listening() and not drain.done()
            may_end.set()
            assert (await latecomer).text == "/late"
            assert ((await reply).text, (await reply).headers["connection"]) == ("/v1/models", "close")
            await drain
        await listener.stop()

    asyncio.run(run())
