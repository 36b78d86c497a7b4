"""Makes sure that vLLM's application stops work on a request whose client has gone."""

import asyncio

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from memplane.cluster.http.gateway import replay

NOTICE_S = 1.0


async def run_until_disconnect(app: ASGIApp, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
    """Serve tells of a disconnect by a message, by cancelling us, or both. vLLM must get the message first: if it is
    only cancelled, its handler runs on in a task of its own. From then on nothing is sent.
    """
    is_gone = asyncio.Event()

    async def wait_for_disconnect() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    async def wait_until_gone() -> Message:
        await is_gone.wait()
        return {"type": "http.disconnect"}

    async def send_unless_gone(message: Message) -> None:
        if not is_gone.is_set():
            await send(message)

    work = asyncio.ensure_future(app(scope, replay(body, wait_until_gone), send_unless_gone))
    leaving = asyncio.ensure_future(wait_for_disconnect())
    try:
        await asyncio.wait([work, leaving], return_when=asyncio.FIRST_COMPLETED)
    finally:
        leaving.cancel()
        if not work.done():
            is_gone.set()
            asyncio.get_running_loop().call_later(NOTICE_S, work.cancel)
    if work.done():
        work.result()
