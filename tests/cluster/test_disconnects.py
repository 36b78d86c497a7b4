import asyncio

import pytest
from fastapi import FastAPI, Request

from memplane.cluster.http.disconnects import run_until_disconnect


@pytest.mark.parametrize("told_by", ["a message", "a cancel"])
def test_vllms_handler_stops_however_serve_tells_of_a_disconnect(told_by):
    from vllm.entrypoints.serve.utils.api_utils import with_cancellation

    async def run():
        app, began, stopped, left, sent = FastAPI(), asyncio.Event(), asyncio.Event(), asyncio.Event(), []

        @app.post("/")
        @with_cancellation
        async def handler(raw_request: Request):
            began.set()
            try:
                await asyncio.Event().wait()
            finally:
                stopped.set()

        async def receive():
            await left.wait()
            return {"type": "http.disconnect"}

        async def send(message):
            sent.append(message)

        scope = {"type": "http", "method": "POST", "path": "/", "query_string": b"", "headers": []}
        serving = asyncio.create_task(run_until_disconnect(app, scope, b"", receive, send))
        await began.wait()
        left.set() if told_by == "a message" else serving.cancel()
        await asyncio.wait_for(stopped.wait(), 10)
        assert not sent

    asyncio.run(run())
