"""Who is calling: tenants, their keys and their roles."""

import hashlib
import ipaddress
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, get_args

from pydantic import BaseModel, Field
from starlette.datastructures import Headers

from memplane.agents.secret import Secret
from memplane.memory.access import Viewer
from memplane.wire.errors import ApiError

Role = Literal["use", "curate", "approve", "admin"]
OPEN_TENANT = "default"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class KeyConfig(BaseModel, extra="forbid", frozen=True):
    """Each entry is an API key. docs/topics/operations.md says what each role allows."""

    name: str = Field(min_length=1)
    """The key's name in the audit log. A call must be approved under another name than the one that submitted it."""
    secret: Secret
    """What callers send as the key. Write it as `"${VARIABLE}"`, to keep it out of the file. No two keys may share a
    secret.
    """
    roles: frozenset[Role] = frozenset({"use"})
    """What the key may do."""


class TenantConfig(BaseModel, extra="forbid", frozen=True):
    """Each tenant has its own KV, memory, sessions and workflows, which no other tenant can see."""

    keys: list[KeyConfig] = []
    """The tenant's API keys."""
    tokens_per_minute: int | None = Field(default=None, ge=1)
    """The tenant's rate limit, in prompt and completion tokens, over all models and ingresses. By default, there is
    none.
    """


@dataclass(frozen=True)
class Caller:
    tenant: str
    key_name: str | None
    """None where no tenants are configured, and for the cluster's own calls."""
    roles: frozenset[Role]

    def require(self, role: Role, *alternatives: Role) -> None:
        if self.roles.isdisjoint({role, *alternatives}):
            raise ApiError(403, f"This needs the role '{role}'. Use a key that has it, or add it to this key's roles.")

    def viewer(self, subject: str | None, *also_overseeing: Role) -> Viewer:
        return Viewer(self.tenant, subject, not self.roles.isdisjoint({"curate", *also_overseeing}))


class Keyring:
    """Finds the caller by API key. With no tenants, this machine's programs are one open tenant with every role."""

    def __init__(self, tenants: Mapping[str, TenantConfig]) -> None:
        self._open = not tenants
        self._callers = {
            _digest(key.secret.get_secret_value()): Caller(name, key.name, key.roles)
            for name, tenant in tenants.items()
            for key in tenant.keys
        }

    def identify(self, headers: Headers) -> Caller:
        if self._open:
            _refuse_web_pages(headers)
            return Caller(OPEN_TENANT, None, frozenset(get_args(Role)))
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        secret = bearer.strip() if scheme.lower() == "bearer" else headers.get("x-api-key")
        if not secret:
            raise ApiError(401, "No API key was sent. Send one as 'Authorization: Bearer KEY' or 'x-api-key: KEY'.")
        if caller := self._callers.get(_digest(secret)):
            return caller
        raise ApiError(401, "The API key is not known. Use one that the configuration lists under tenants.")


def _refuse_web_pages(headers: Headers) -> None:
    """A page of any site can call a loopback port, and can read the reply once its own name resolves to one."""
    host = headers.get("host", "localhost")
    is_own_page = headers.get("origin", f"//{host}").partition("//")[2].lower() == host.lower()
    if not is_own_page or not is_loopback(re.sub(r":\d+$", "", host).strip("[]")):
        raise ApiError(
            403,
            "A cluster with no keys answers only at localhost, and no other site's pages. "
            "Use 127.0.0.1, or add keys under `tenants`.",
        )


def _digest(secret: str) -> bytes:
    # Looking up a digest takes a time that says nothing about the secret.
    return hashlib.sha256(secret.encode()).digest()
