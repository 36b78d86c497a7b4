"""The `memory` section of the configuration."""

from pathlib import Path

from pydantic import BaseModel, ByteSize, Field, ValidationInfo, field_validator

from memplane.kvpool.config import Allowance

DEFAULT_EMBEDDING_MODEL = "ibm-granite/granite-embedding-97m-multilingual-r2"


class MemoryConfig(BaseModel, extra="forbid", frozen=True):
    """See docs/topics/memory.md."""

    embedding_model: str = Field(default=DEFAULT_EMBEDDING_MODEL, min_length=1)
    """The encoder for memory search and `/v1/embeddings`: a name on the Hugging Face hub, or a local folder."""
    summary_model: str | None = None
    """The alias of the model that writes summaries. By default, the first of `models`."""
    response_days: float = Field(default=30, ge=0, le=3650)
    """How many days a chain of stored responses is kept after its last response. With 0, no response is stored."""
    prefetch: Allowance = ByteSize(256 << 20)
    """memplane guesses which memory an agent will need next, and loads its KV from disk ahead of time. This is the most
    DRAM that such guesses may take on each node. 0 turns prefetching off.
    """

    @field_validator("embedding_model")
    @classmethod
    def _from_config_folder(cls, name: str, info: ValidationInfo) -> str:
        folder = Path((info.context or {}).get("folder", "."), name).absolute()
        return str(folder) if folder.is_dir() else name
