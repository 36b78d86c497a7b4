"""What GET /v1/whoami answers. It needs pydantic alone."""

from pydantic import BaseModel, Field


class Identity(BaseModel):
    tenant: str
    key_name: str | None = Field(description="Null if the cluster has no keys.")
    roles: list[str]
    keyless: bool = Field(description="The cluster has no keys, so every program on its machine has every role.")
    version: str = Field(description="The version of memplane.")
    started_at: float = Field(description="Since when an ingress has run without a break, in Unix time.")
