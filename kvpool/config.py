"""The `pool` section of the configuration."""

from typing import Literal

from pydantic import BaseModel, ByteSize, field_validator

MIN_DRAM_BYTES = 16 << 20


class PoolConfig(BaseModel, extra="forbid", frozen=True):
    dram: ByteSize = ByteSize(1 << 30)
    """Shared memory for KV on each node, bookkeeping included."""
    codec: Literal["exact"] = "exact"

    @field_validator("dram")
    @classmethod
    def _holds_some_chunks(cls, dram: ByteSize) -> ByteSize:
        if dram < MIN_DRAM_BYTES:
            raise ValueError(f"{dram.human_readable()} is too small; give at least 16MiB, with its unit, as in 1GiB")
        return dram
