"""The whole configuration. Each folder owns the model of its own section."""

from collections import Counter
from typing import Literal, Self
from urllib.parse import urlsplit

from pydantic import BaseModel, Field, field_validator, model_validator

from memplane.agents.config import MOST_CONNECTIONS_EACH, WorkflowsConfig
from memplane.cluster.http.auth import OPEN_TENANT, TenantConfig, is_loopback
from memplane.engine.config import ModelConfig, default_model
from memplane.kvpool.config import PoolConfig
from memplane.memory.config import MemoryConfig


class ConfigError(Exception):
    """The cluster cannot start as configured. The message gives the cause and the fix."""


class HttpConfig(BaseModel, extra="forbid", frozen=True):
    """An ingress is a process that answers HTTP, tokenises each prompt and routes it to a replica."""

    host: str = Field(default="127.0.0.1", min_length=1)
    """The address to listen on. Any address other than loopback needs keys under `tenants`. memplane has no TLS, so put
    a proxy in front of it.
    """
    port: int = Field(default=8000, ge=1, le=65535)
    """The port to listen on."""
    replicas: int = Field(default=1, ge=1, le=64)
    """How many ingresses to run. Add more when tokenising fills a core. The ingresses of one node share the port."""
    placement: Literal["head", "any"] = "head"
    """Whether ingresses run on Ray's head node, or on any node. `any` needs a PostgreSQL `database`, and `0.0.0.0` or
    `::` as `host`. See docs/guides/nodes.md.
    """
    max_queued: int = Field(default=256, ge=0, le=4096)
    """How many requests may wait for one model in each ingress. Past that, a request gets a 429."""
    max_hold_s: float = Field(default=60, ge=0, le=600)
    """The longest that a conversation's next turn may be held back while other conversations fill the caches, in
    seconds. 0 turns holding off. See docs/topics/routing.md.
    """
    otlp_endpoint: str | None = None
    """The OTLP/HTTP address of an OpenTelemetry collector, such as `http://collector:4318`. It is sent a trace of each
    model request.
    """

    @field_validator("otlp_endpoint")
    @classmethod
    def _check_collector(cls, url: str | None) -> str | None:
        if url and not (urlsplit(url).scheme in ("http", "https") and urlsplit(url).hostname):
            raise ValueError("It is not an HTTP URL. Give the collector's OTLP/HTTP address, such as http://HOST:4318")
        return url or None

    @property
    def is_loopback(self) -> bool:
        return is_loopback(self.host)

    @property
    def is_everywhere(self) -> bool:
        """Every node has this address."""
        return self.host in ("0.0.0.0", "::")

    @property
    def url(self) -> str:
        """Where a client on this machine reaches the server."""
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)
        return f"http://[{host}]:{self.port}" if ":" in host else f"http://{host}:{self.port}"


class Config(WorkflowsConfig, extra="forbid", frozen=True):
    http: HttpConfig = HttpConfig()
    """The HTTP server."""
    models: list[ModelConfig] = Field(default_factory=lambda: [default_model()], min_length=1)
    """The models to serve. The first one answers requests that name no model. By default, memplane runs one replica of
    `Qwen/Qwen3-4B-Instruct-2507` on a GPU, or of `HuggingFaceTB/SmolLM2-360M-Instruct` on a CPU.
    """
    pool: PoolConfig = PoolConfig()
    """The KV pool that the replicas share."""
    memory: MemoryConfig = MemoryConfig()
    """Agents' memory, and stored responses."""
    tenants: dict[str, TenantConfig] = Field(default_factory=dict)
    """Who may call, and with which API keys. With no tenants, every caller is the tenant `default` and has every role.
    A request must then be addressed to localhost, and must not come from another site's page.
    """

    @model_validator(mode="after")
    def _check_cluster(self) -> Self:
        aliases = [alias for model in self.models for alias in model.served_names]
        if twice := [alias for alias, count in Counter(aliases).items() if count > 1]:
            raise ValueError(
                f"Two models are called '{twice[0]}'. Give each an `alias`, and each adapter a name, of its own."
            )
        if taken := [name for name in self.endpoints if name in aliases]:
            raise ValueError(f"An endpoint and a model are both called '{taken[0]}'. Rename the endpoint.")
        if self.memory.summary_model not in (None, *aliases):
            raise ValueError(f"memory.summary_model is not one of the cluster's models. Use one of {aliases}.")
        known = [*aliases, *self.endpoints]
        for name, template in self.templates.items():
            if unknown := [model for model in template.models if model not in known]:
                raise ValueError(f"The template '{name}' uses the unknown model '{unknown[0]}'. Use one of {known}.")
        if unknown := [tenant for tenant in self.pool.quotas if tenant not in self.tenant_names]:
            raise ValueError(f"pool.quotas names the unknown tenant '{unknown[0]}'. Use one of {self.tenant_names}.")
        secrets = [key.secret.get_secret_value() for tenant in self.tenants.values() for key in tenant.keys]
        if len(set(secrets)) < len(secrets):
            raise ValueError("Two keys under `tenants` have the same secret. Give each its own.")
        if self.tenants and not secrets:
            raise ValueError("No tenant has a key, so nobody could call. Add `keys`, or remove `tenants`.")
        if not self.http.is_loopback and not secrets:
            raise ValueError(
                f"http.host is {self.http.host}, which other machines can reach, and no keys are set. "
                "Add keys under `tenants`, or listen on 127.0.0.1."
            )
        if self.http.placement == "any" and not (self.database and self.http.is_everywhere):
            raise ValueError(
                "With http.placement: any, every node must reach the database and have the address. "
                "Set `database` to a PostgreSQL URL and http.host to 0.0.0.0, or leave the ingresses on the head."
            )
        return self

    @property
    def num_database_pools(self) -> int:
        """With the ingresses' and the upkeep's."""
        return super().num_database_pools + self.http.replicas + 1

    @property
    def connections_per_tenant(self) -> int:
        """In an ingress, for reading and again for writing. So one that waits for its own lock leaves some free."""
        return max(self.connections_each // 3, 1) if self.database else MOST_CONNECTIONS_EACH

    @property
    def tokens_per_minute(self) -> dict[str, int]:
        """Of the tenants that have a rate."""
        return {name: tenant.tokens_per_minute for name, tenant in self.tenants.items() if tenant.tokens_per_minute}

    @property
    def summary_model(self) -> str:
        return self.memory.summary_model or self.models[0].alias[0]

    @property
    def tenant_names(self) -> list[str]:
        return list(self.tenants) or [OPEN_TENANT]
