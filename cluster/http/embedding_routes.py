"""The route /v1/embeddings, in OpenAI's shape."""

import asyncio
import base64
from typing import Annotated, Any, Literal

import msgspec
from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field, field_validator

from memplane.cluster.http.disconnects import until_disconnect
from memplane.cluster.http.gateway import CLIENT_LEFT
from memplane.cluster.http.parameters import User
from memplane.cluster.serving import metrics
from memplane.cluster.serving.embeddings import Embedded, Embeddings
from memplane.cluster.serving.replies import IGNORED_HEADER
from memplane.cluster.serving.request_fields import check_fields, find_model
from memplane.wire.errors import ApiError

MAX_TEXTS = 2048
ALIAS = "memory"
Texts = Annotated[list[Annotated[str, Field(min_length=1)]], Field(min_length=1, max_length=MAX_TEXTS)]


class NewEmbeddings(BaseModel):
    input: Texts = Field(description="One text, or a list of them. Token ids are refused.")
    model: str | None = Field(None, description=f"`{ALIAS}`, or the name of memory.embedding_model.")
    encoding_format: Literal["float", "base64"] | None = Field(None, description="By default, `float`.")
    dimensions: int | None = Field(None, description="If it is given, it must be the encoder's own.")
    user: str | None = Field(None, description="It has no effect.")

    @field_validator("input", mode="before")
    @classmethod
    def _as_texts(cls, given: Any) -> Any:
        if isinstance(given, list) and given and isinstance(given[0], int | list):
            raise ValueError("Token ids differ by model. Send text; in LangChain, set check_embedding_ctx_length=False")
        return [given] if isinstance(given, str) else given


class Vector(BaseModel):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str = Field(description="Of length 1. As base64, it is little-endian float32.")


class EmbeddingUsage(BaseModel):
    prompt_tokens: int
    total_tokens: int


class VectorList(BaseModel):
    object: Literal["list"]
    model: str
    data: list[Vector]
    usage: EmbeddingUsage


def embedding_routes(embeddings: Embeddings) -> APIRouter:
    router = APIRouter(tags=["models"])
    names = dict.fromkeys([ALIAS, embeddings.name, embeddings.name.rpartition("/")[2]])

    @router.post("/v1/embeddings", response_model=VectorList)
    async def create_embeddings(new: NewEmbeddings, request: Request, user: User) -> Response:
        """Embed texts with the encoder that memory uses, in OpenAI's protocol.

        Needs the role `use`. Nothing is stored. A request holds up to 2,048 texts and 300,000 tokens, and each text up
        to 500 tokens and 8,192 characters.
        """
        ignored = metrics.note_ignored(check_fields(request.state.json, NewEmbeddings.model_fields))
        find_model(names, new.model or ALIAS)  # Another model's vectors would not compare with these.
        async with until_disconnect(request.receive):
            embedded = await embeddings.embed(new.input)
            size = len(embedded.vectors[0])
            if new.dimensions not in (None, size):
                raise ApiError(400, f"The encoder's vectors have {size} dimensions. Leave it out.", "dimensions")
            body = await asyncio.to_thread(_encode, embeddings.name, embedded, new.encoding_format == "base64")
            headers = {IGNORED_HEADER: ", ".join(ignored)} if ignored else None
            return Response(body, media_type="application/json", headers=headers)
        return Response(status_code=CLIENT_LEFT)

    return router


def _encode(model: str, embedded: Embedded, as_base64: bool) -> bytes:
    """A VectorList. FastAPI would check every number, on the event loop."""
    data = []
    for index, vector in enumerate(embedded.vectors):
        value = base64.b64encode(vector.astype("<f4").tobytes()).decode() if as_base64 else vector.tolist()
        data.append(msgspec.Raw(msgspec.json.encode({"object": "embedding", "index": index, "embedding": value})))
    usage = {"prompt_tokens": embedded.num_tokens, "total_tokens": embedded.num_tokens}
    return msgspec.json.encode({"object": "list", "model": model, "data": data, "usage": usage})
