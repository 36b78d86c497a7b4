"""The `memory` section of the configuration."""

from pathlib import Path

from pydantic import BaseModel, ByteSize, Field, ValidationInfo, field_validator

from memplane.kvpool.config import Allowance

DEFAULT_EMBEDDING_MODEL = "ibm-granite/granite-embedding-97m-multilingual-r2"


class MemoryConfig(BaseModel, extra="forbid", frozen=True):
    embedding_model: str = Field(default=DEFAULT_EMBEDDING_MODEL, min_length=1)
    summary_model: str | None = None
    response_days: float = Field(default=30, ge=0, le=3650)
    """How long a chain of stored responses is kept after its last one. With 0, none is stored."""
    prefetch: Allowance = ByteSize(256 << 20)
    """The most KV that waits in a node's DRAM on a guess."""

    @field_validator("embedding_model")
    @classmethod
    def _from_config_folder(cls, name: str, info: ValidationInfo) -> str:
        folder = Path((info.context or {}).get("folder", "."), name).absolute()
        return str(folder) if folder.is_dir() else name
