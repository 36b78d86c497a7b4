import asyncio

from memplane.cluster.serving.model_call import ModelCall, ServedPrompt
from memplane.cluster.serving.replies import Annotator
from memplane.cluster.serving.request_fields import Options
from memplane.wire.errors import ApiError


def test_a_stream_that_has_begun_and_loses_its_replica_ends_with_the_reason():
    call, sent = ModelCall("id", "acme", Options(), True), []

    async def send(message):
        sent.append(message)

    async def run():
        annotator = Annotator(send, call, "/v1/responses", usage_chunk_wanted=True)
        await annotator({"type": "http.response.start", "status": 200, "headers": []})
        assert not sent
        call.served.append(ServedPrompt("replica", None, None, 0.0, []))
        await annotator({"type": "http.response.body", "body": b"event: response.created\n\n", "more_body": True})
        call.refusal = ApiError(503, "The replica stopped.")
        await annotator.finish()
        assert annotator.status == 503

    asyncio.run(run())
    assert sent[0]["status"] == 200 and not sent[-1].get("more_body")
    assert sent[-1]["body"].startswith(b"event: error") and b"The replica stopped." in sent[-1]["body"]
