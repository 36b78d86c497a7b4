"""The keys of the configuration that workflows use."""

import base64
import sys
from pathlib import Path
from typing import Annotated, Any, Self
from urllib.parse import urlsplit

from pydantic import (
    BaseModel,
    BeforeValidator,
    Field,
    HttpUrl,
    JsonValue,
    PrivateAttr,
    SecretStr,
    ValidationInfo,
    field_validator,
    model_validator,
)

from memplane.agents.template import NOT_EMPTY, TemplateConfig

LEAST_CONNECTIONS_EACH, MOST_CONNECTIONS_EACH = 2, 15
LEAST_WEBHOOK_KEY_BYTES = 24


def _trimmed(secret: Any) -> Any:
    """A variable that was filled from a file often ends in a line break."""
    if isinstance(secret, str) and not secret.strip():
        raise ValueError("It is empty, or its variable is. Give it a value")
    return secret.strip() if isinstance(secret, str) else secret


Secret = Annotated[SecretStr, BeforeValidator(_trimmed)]


def _is_private(url: str) -> bool:
    return url.startswith("https://") or urlsplit(url).hostname in ("localhost", "127.0.0.1", "::1")


def _folder(context: dict[str, Any] | None) -> Path:
    return Path((context or {}).get("folder", ".")).absolute()


class OAuthConfig(BaseModel, extra="forbid", frozen=True):
    """The client credentials grant."""

    issuer: str = Field(pattern="^https?://")
    """The one authorization server that is sent the secret."""
    client_id: str = Field(min_length=1, coerce_numbers_to_str=True)
    client_secret: Secret
    scopes: list[str] = []
    resource: str | None = None
    """What a token is asked for, if not the server's `url`."""


class WebhookConfig(BaseModel, extra="forbid", frozen=True):
    url: Secret
    secret: Secret

    @field_validator("url")
    @classmethod
    def _check_url(cls, url: SecretStr) -> SecretStr:
        try:
            HttpUrl(url.get_secret_value())
        except ValueError:
            raise ValueError("It is not a URL. Write it as https://HOST/PATH") from None
        return url

    @field_validator("secret")
    @classmethod
    def _check_secret(cls, secret: SecretStr) -> SecretStr:
        if len(_webhook_key(secret)) < LEAST_WEBHOOK_KEY_BYTES:
            raise ValueError("It is not a webhook's key. Make one with `echo whsec_$(openssl rand -base64 32)`")
        return secret

    @property
    def key(self) -> bytes:
        return _webhook_key(self.secret)


def _webhook_key(secret: SecretStr) -> bytes:
    """Empty unless it is whsec_ and then base64."""
    prefix, _, encoded = secret.get_secret_value().partition("_")
    try:
        return base64.b64decode(encoded, validate=True) if prefix == "whsec" else b""
    except ValueError:
        return b""


class ToolServerConfig(BaseModel, extra="forbid", frozen=True):
    command: list[str] | None = Field(default=None, min_length=1)
    env: dict[str, str] = Field({}, repr=False)
    url: str | None = Field(default=None, pattern="^https?://")
    headers: dict[str, str] = Field({}, repr=False)
    oauth: OAuthConfig | None = None
    read_only: list[str] = []
    """Every other tool has side effects, whatever the server says of it."""
    idempotency_keys: dict[str, str] = {}
    """By tool: the argument in which it takes one."""
    timeout_s: float = Field(default=60, gt=0, allow_inf_nan=False)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.command is None) == (self.url is None):
            raise ValueError("A tool server is either started or reached. Give it `command` or `url`, and not both.")
        if self.url and self.env:
            raise ValueError("`env` reaches only a server that is started by `command`. Remove it.")
        if self.command and self.headers:
            raise ValueError("`headers` reach only a server at a `url`. Remove them.")
        if self.command and self.oauth:
            raise ValueError("`oauth` is only for a server at a `url`. Remove it.")
        if self.oauth and "authorization" in map(str.lower, self.headers):
            raise ValueError("`oauth` sets the header Authorization itself. Remove one of them.")
        if self.url and self.oauth and not all(map(_is_private, (self.url, self.oauth.issuer))):
            raise ValueError("`oauth` would send its secrets in the clear. Use https:// in `url` and in `issuer`.")
        for name, value in self.headers.items():
            if not (name + value).isascii() or not (name + value).isprintable() or value != value.strip():
                raise ValueError(f"The header {name!r} holds a line break, an outer space or more than ASCII. Mend it.")
        return self

    @property
    def argv(self) -> list[str]:
        assert self.command
        return [sys.executable, *self.command[1:]] if self.command[0] == "python" else self.command


class EndpointConfig(BaseModel, extra="forbid", frozen=True):
    """A model outside the cluster, behind OpenAI's chat completions."""

    url: str = Field(pattern="^https?://")
    model: str
    api_key: SecretStr | None = None
    context_tokens: int = Field(default=32768, ge=1024)
    options: dict[str, JsonValue] = {}
    """Added to each request. A null removes that field."""

    @field_validator("api_key", mode="before")
    @classmethod
    def _check_key(cls, key: Any) -> Any:
        if isinstance(key, str) and not ((key := key.strip()).isascii() and key.isprintable()):
            raise ValueError("It holds a line break or more than ASCII. Set it again.")
        return key


class WorkflowsConfig(BaseModel, extra="forbid", frozen=True, hide_input_in_errors=True):
    """Validate with `context={"folder": ...}`, from which relative paths start."""

    state_dir: Path = Field(default=Path("state"), validate_default=True)
    database: SecretStr | None = None
    database_connections: int = Field(default=90, ge=1)
    """In all. PostgreSQL allows 100 by default."""
    workers: int = Field(default=1, ge=1, le=64)
    tools: dict[str, ToolServerConfig] = {}
    endpoints: dict[str, EndpointConfig] = {}
    policy: Annotated[Path | None, NOT_EMPTY] = None
    templates: dict[str, TemplateConfig] = {}
    approval_webhook: WebhookConfig | None = None
    _folder: Path = PrivateAttr()
    _policy_text: str | None = PrivateAttr(None)

    def model_post_init(self, context: Any) -> None:
        self._folder = _folder(context)  # type: ignore[misc]  # Private attributes are not frozen.

    @field_validator("state_dir", "policy")
    @classmethod
    def _from_config_folder(cls, path: Path | None, info: ValidationInfo) -> Path | None:
        return path and _folder(info.context) / path.expanduser()

    @field_validator("database")
    @classmethod
    def _check_database(cls, url: SecretStr | None) -> SecretStr | None:
        if url is not None:
            from sqlalchemy import exc, make_url

            try:
                if urlsplit(url.get_secret_value()).scheme not in ("postgresql", "postgres", "postgresql+psycopg"):
                    raise ValueError
                make_url(url.get_secret_value())
            except (ValueError, exc.ArgumentError):
                raise ValueError("Write postgresql://USER:PASSWORD@HOST/NAME, or leave it out for SQLite") from None
        return url

    @model_validator(mode="after")
    def _check_workflows(self) -> Self:
        for server in self.tools:
            if not server or "." in server:
                raise ValueError(f"The tool server '{server}' needs a name without a dot. Rename it.")
        for name, template in self.templates.items():
            for rule in template.allow:
                server, _, tool = rule.tool.partition(".")
                if not tool or server not in self.tools:
                    raise ValueError(
                        f"The template '{name}' allows '{rule.tool}', which is on no known server. "
                        f"Write SERVER.TOOL, with a server listed under `tools`, which has {list(self.tools)}."
                    )
                if (key := self.idempotency_argument(rule.tool)) in rule.arguments:
                    raise ValueError(f"memplane fills '{key}' of {rule.tool} itself. Remove it from '{name}'.")
        if self.database and self.connections_each < LEAST_CONNECTIONS_EACH:
            raise ValueError(
                f"So many processes need {LEAST_CONNECTIONS_EACH * self.num_database_pools} connections to PostgreSQL. "
                "Raise its max_connections, and then `database_connections`."
            )
        if self.policy and self._policy_text is None:
            self._policy_text = _read_policy(self.policy)  # type: ignore[misc]
        return self

    @property
    def folder(self) -> Path:
        """The configuration file's, and the working directory of the tool servers."""
        return self._folder

    @property
    def database_target(self) -> Path | str:
        return self.database.get_secret_value() if self.database else self.state_dir / "memplane.db"

    @property
    def num_database_pools(self) -> int:
        """A worker has one for the ledger, one for DBOS and one in its oracle."""
        return 3 * self.workers

    @property
    def connections_each(self) -> int:
        return min(self.database_connections // self.num_database_pools, MOST_CONNECTIONS_EACH)

    @property
    def policy_text(self) -> str:
        """The policy as it was when checked, so that a restarted oracle enforces the same one."""
        return self._policy_text or ""

    def is_read_only(self, tool: str) -> bool:
        server, _, name = tool.partition(".")
        return server in self.tools and name in self.tools[server].read_only

    def idempotency_argument(self, tool: str) -> str | None:
        server, _, name = tool.partition(".")
        return self.tools[server].idempotency_keys.get(name) if server in self.tools else None


def _read_policy(path: Path) -> str:
    from cedarpy import PolicySet  # Processes that are only handed a configuration never load Cedar.

    try:
        text = path.read_text(encoding="utf-8-sig")
        PolicySet.from_str(text)
    except OSError as error:
        raise ValueError(f"The policy {path} cannot be read: {error.strerror}. Point `policy` at a file.") from None
    except UnicodeDecodeError:
        raise ValueError(f"The policy {path} is not UTF-8 text. Save it as UTF-8.") from None
    except ValueError as error:
        raise ValueError(f"The policy {path} is not valid Cedar: {' '.join(str(error).split())}. Correct it.") from None
    return text
