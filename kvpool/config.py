"""The `pool` section of the configuration."""

import os
import re
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ByteSize, Field, ValidationInfo, field_validator

MIN_TIER_BYTES = 16 << 20
MAX_DISK_BYTES = 1 << 48
Codec = Literal["exact", "fp8", "int8"]
_NO_CREDENTIALS = "Credentials go in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or come from the node's role"


def _holds_some_chunks(size: ByteSize) -> ByteSize:
    if size < MIN_TIER_BYTES:
        raise ValueError(f"{size.human_readable()} is too small; give at least 16MiB, with its unit, as in 1GiB")
    if size > MAX_DISK_BYTES:
        raise ValueError(f"{size.human_readable()} is too large; give at most 256TiB")
    return size


def _has_its_unit(size: ByteSize) -> ByteSize:
    if size < 0 or 0 < size < 1 << 20:
        raise ValueError(f"{size.human_readable()} is less than a chunk; give 0 or a size with its unit, as in 1GiB")
    return size


TierSize = Annotated[ByteSize, AfterValidator(_holds_some_chunks)]
Allowance = Annotated[ByteSize, AfterValidator(_has_its_unit)]


class DiskConfig(BaseModel, extra="forbid", frozen=True):
    path: Path
    capacity: TierSize
    """For all the files in the folder, the manifest included."""
    daily_writes: Allowance | None = None

    @field_validator("path")
    @classmethod
    def _from_config_folder(cls, path: Path, info: ValidationInfo) -> Path:
        if path == Path():
            raise ValueError("It is empty, or the configuration's own folder. Give the disk a folder of its own")
        return Path((info.context or {}).get("folder", "."), os.path.expanduser(path)).absolute()  # noqa: PTH111 - Path's raises.


class SharedConfig(BaseModel, extra="forbid", frozen=True, hide_input_in_errors=True):
    url: str
    """s3://BUCKET/PREFIX, or a folder that every node mounts at the same path."""
    capacity: TierSize
    """For all nodes together."""
    endpoint: str | None = None
    """Of an S3 server that is not Amazon's."""
    region: str | None = Field(default=None, pattern=r"^[\w-]+$")

    @property
    def is_s3(self) -> bool:
        return self.url.startswith("s3://")

    @field_validator("url")
    @classmethod
    def _names_a_bucket_or_folder(cls, url: str) -> str:
        if re.fullmatch(r"s3://[\w.-]+(/[\w.=-]+)*/?|(/[^/\0]+)+/?", url):
            return url.removesuffix("/")
        raise ValueError(f"Give s3://BUCKET/PREFIX, or the absolute path of a folder. {_NO_CREDENTIALS}")

    @field_validator("endpoint", "region")
    @classmethod
    def _is_for_s3(cls, value: str | None, info: ValidationInfo) -> str | None:
        if value and info.data.get("url", "").startswith("/"):
            raise ValueError("A folder has none. Remove it, or give an s3:// url")
        return value

    @field_validator("endpoint")
    @classmethod
    def _names_a_server(cls, endpoint: str | None) -> str | None:
        if endpoint is None or re.fullmatch(r"https?://([\w.-]+|\[[0-9a-fA-F:]+\])(:\d{1,5})?/?", endpoint):
            return endpoint and endpoint.removesuffix("/")
        raise ValueError(f"Give https://HOST or http://HOST:PORT. {_NO_CREDENTIALS}")


class QuotaConfig(BaseModel, extra="forbid", frozen=True):
    """What one tenant may hold on each node, and in the shared tier."""

    dram: Allowance | None = None
    disk: Allowance | None = None
    """On each disk."""
    pinned: Allowance | None = None
    shared: Allowance | None = None


class PoolConfig(BaseModel, extra="forbid", frozen=True):
    dram: TierSize = ByteSize(1 << 30)
    """Shared memory for KV on each node, bookkeeping included. Behind GPUs, the launcher raises this default."""
    disks: list[DiskConfig] = Field(default=[], max_length=64)
    """Fastest first."""
    ephemeral_disks: bool = False
    """They are destroyed when their node leaves, as an emptyDir is, so no erasure waits for them."""
    shared: SharedConfig | None = None
    """Under the disks, and common to all nodes."""
    codec: Codec = "exact"
    policy: Literal["lifetime", "lru"] = "lifetime"
    quotas: dict[str, QuotaConfig] = {}

    @property
    def can_flush(self) -> bool:
        """Some tier outlasts DRAM."""
        return bool(self.disks or self.shared)

    @field_validator("disks")
    @classmethod
    def _each_has_its_folder(cls, disks: list[DiskConfig]) -> list[DiskConfig]:
        if len({disk.path.resolve() for disk in disks}) < len(disks):
            raise ValueError("Two disks have the same path. Give each its own folder")
        return disks

    def quotas_of(self, kind: Literal["dram", "disk", "pinned", "shared"]) -> dict[str, int]:
        return {tenant: size for tenant, quota in self.quotas.items() if (size := getattr(quota, kind)) is not None}
