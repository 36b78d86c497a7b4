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
    """Each entry is a disk tier, on every node. KV reveals its prompt, and the files are not encrypted."""

    path: Path
    """A folder for this tier alone, on a local file system."""
    capacity: TierSize
    """The most that all the files in the folder may take, from 16MiB to 256TiB. Lowering it drops the chunks that lie
    past the new end.
    """
    daily_writes: Allowance | None = None
    """The most that may be written in one UTC day, across restarts and flushes too. Use it to spare an SSD."""

    @field_validator("path")
    @classmethod
    def _from_config_folder(cls, path: Path, info: ValidationInfo) -> Path:
        if path == Path():
            raise ValueError("It is empty, or the configuration's own folder. Give the disk a folder of its own")
        return Path((info.context or {}).get("folder", "."), os.path.expanduser(path)).absolute()  # noqa: PTH111 - Path's raises.


class SharedConfig(BaseModel, extra="forbid", frozen=True, hide_input_in_errors=True):
    """All nodes write their KV to one bucket or folder, and read it from there when no node has it. So a new node
    starts warm. KV reveals its prompt and is not encrypted, so keep the store private.
    """

    url: str
    """`s3://BUCKET/PREFIX`, of a bucket that exists. Or the absolute path of a folder that every node and the head
    mount at that path, and use as the same user.
    """
    capacity: TierSize
    """The most that all nodes together may store. Once the tier is nine-tenths full, or sooner if it is small, what was
    used longest ago leaves.
    """
    endpoint: str | None = None
    """The address of an S3 server other than Amazon's, such as `https://s3.example.com`."""
    region: str | None = Field(default=None, pattern=r"^[\w-]+$")
    """The bucket's region."""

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
    """The most KV that one tenant may hold. Each quota is 0, or at least 1MiB."""

    dram: Allowance | None = None
    """The tenant's limit in each node's DRAM."""
    disk: Allowance | None = None
    """The tenant's limit on each disk."""
    pinned: Allowance | None = None
    """How much KV the tenant may pin on each node. By default, a quarter of `pool.dram`."""
    shared: Allowance | None = None
    """The tenant's limit in the shared tier. With 0, none of its KV is written there."""


class PoolConfig(BaseModel, extra="forbid", frozen=True):
    """The pool keeps KV in each node's shared memory, then on its disks, and then in a tier that all nodes share. See
    docs/topics/pool.md.
    """

    dram: TierSize = ByteSize(1 << 30)
    """Shared memory for KV on each node, bookkeeping included. It must be at least 16MiB, and fit in `/dev/shm`. If you
    leave it out on a machine with GPUs, memplane raises it to suit the machine: see docs/guides/gpu.md.
    """
    disks: list[DiskConfig] = Field(default=[], max_length=64)
    """Disk tiers, the fastest first."""
    ephemeral_disks: bool = False
    """Set this if the disks are destroyed when their node leaves, so that no erasure waits for them. The Helm chart
    sets it for an emptyDir.
    """
    shared: SharedConfig | None = None
    """A tier in S3 or on a shared file system, below the disks."""
    codec: Codec = "exact"
    """How KV is stored. `fp8` and `int8` keep it in 8 bits, so more fits, but reuse is no longer exact."""
    policy: Literal["lifetime", "lru"] = "lifetime"
    """Which KV is evicted first. `lifetime` learns how soon each kind of chunk is used again. `lru` evicts the least
    recently used.
    """
    quotas: dict[str, QuotaConfig] = {}
    """Limits for single tenants, by the tenant's name."""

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
