"""/v1/embeddings, through OpenAI's client, with the real encoder."""

import asyncio
import threading
from types import SimpleNamespace

import numpy as np
import openai
import pytest

TEXTS = ["How do I get my money back?", "Refunds take nine days.", "The parrot sleeps."]


def test_floats_and_base64_are_the_same_unit_vectors_in_order(cluster, gpt):
    name = cluster.config.memory.embedding_model
    packed = gpt.embeddings.create(model="memory", input=TEXTS)  # The client asks for base64.
    vectors = np.array([each.embedding for each in packed.data])
    assert packed.model == name and [each.index for each in packed.data] == [0, 1, 2]
    assert np.allclose(np.linalg.norm(vectors, axis=1), 1) and vectors[0] @ vectors[1] > vectors[0] @ vectors[2]

    options = {"model": name, "encoding_format": "float", "dimensions": vectors.shape[1], "extra_body": {"hint": 1}}
    raw = gpt.embeddings.with_raw_response.create(input=TEXTS[1], **options)
    alone = raw.parse()
    assert raw.headers["x-memplane-ignored-fields"] == "hint"
    assert np.allclose(alone.data[0].embedding, vectors[1], atol=1e-5)  # Padding changes the rounding.
    assert 5 <= alone.usage.prompt_tokens == alone.usage.total_tokens < packed.usage.total_tokens


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"input": ["Hello", "word " * 600]}, r"input\.1 has \d+ tokens, and the most is 500"),
        ({"input": " " * 9000}, "9000 characters"),
        ({"input": ""}, r"input\.0"),
        ({"input": []}, "at least 1"),
        ({"input": ["a"] * 2049}, "at most 2048"),
        ({"input": [[1, 2]]}, "check_embedding_ctx_length"),
        ({"model": "text-embedding-3-small"}, "not served here.*memory"),
        ({"dimensions": 7}, r"have \d+ dimensions"),
    ],
)
def test_what_cannot_be_embedded_as_asked_is_refused(gpt, fields, named):
    with pytest.raises((openai.BadRequestError, openai.NotFoundError), match=named):
        gpt.embeddings.create(**{"model": "memory", "input": "Hello"} | fields)


@pytest.mark.anyio
async def test_a_tenant_waits_for_no_other_and_a_cancelled_request_stops():
    """With an encoder that is scripted to hang."""
    from memplane.cluster.serving.embeddings import Embeddings
    from memplane.wire.fair_threads import TENANT

    has_begun = threading.Event()
    may_go_on = threading.Event()
    batches = []

    def embed(texts):
        batches.append(texts[0])
        if texts[0] == "slow":
            has_begun.set()
            may_go_on.wait(60)
        return [np.ones(1)] * len(texts)

    embeddings = Embeddings(SimpleNamespace(name="/models/scripted", embed=embed))
    embeddings._tokenizer = SimpleNamespace(encode=lambda text, verbose: text, model_max_length=512)

    async def ask(tenant, texts):
        TENANT.set(tenant)
        return await embeddings.embed(texts)

    bulk = asyncio.create_task(ask("acme", ["slow"] * 100))
    await asyncio.to_thread(has_begun.wait, 60)
    await asyncio.create_task(ask("globex", ["other"]))
    bulk.cancel()
    await asyncio.wait([bulk])
    may_go_on.set()
    await asyncio.create_task(ask("acme", ["next"]))
    assert batches == ["slow", "other", "next"] and embeddings.name == "scripted"
