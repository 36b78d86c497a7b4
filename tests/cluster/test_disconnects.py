import asyncio

import pytest

from memplane.cluster.http.disconnects import until_disconnect


def test_a_disconnect_cancels_the_block_and_what_follows_it_goes_on():
    async def run():
        steps = []

        async def receive():
            return {"type": "http.disconnect"}

        async with until_disconnect(receive):
            try:
                await asyncio.Event().wait()
            finally:
                steps.append("stopped")
        return [*steps, "went on"]

    assert asyncio.run(run()) == ["stopped", "went on"]


def test_a_timeout_of_the_blocks_own_is_not_taken_for_a_disconnect():
    async def run():
        async with until_disconnect(asyncio.Event().wait):
            raise TimeoutError

    with pytest.raises(TimeoutError):
        asyncio.run(run())
