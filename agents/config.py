"""The keys of the configuration that workflows use."""

import base64
import sys
from pathlib import Path
from typing import Annotated, Any, Self
from urllib.parse import urlsplit

from pydantic import (
    BaseModel,
    Field,
    HttpUrl,
    JsonValue,
    PrivateAttr,
    SecretStr,
    ValidationInfo,
    field_validator,
    model_validator,
)

from memplane.agents.secret import Secret
from memplane.agents.template import NOT_EMPTY, TemplateConfig

LEAST_CONNECTIONS_EACH = 2
MOST_CONNECTIONS_EACH = 15
LEAST_WEBHOOK_KEY_BYTES = 24


def _is_private(url: str) -> bool:
    return url.startswith("https://") or urlsplit(url).hostname in ("localhost", "127.0.0.1", "::1")


def _folder(context: dict[str, Any] | None) -> Path:
    return Path((context or {}).get("folder", ".")).absolute()


class OAuthConfig(BaseModel, extra="forbid", frozen=True):
    """memplane gets its tokens for the server by OAuth's client credentials grant. Every tenant's calls use the same
    credentials. `issuer` and the server's `url` need HTTPS, unless they are on this machine.
    """

    issuer: str = Field(pattern="^https?://")
    """The URL of the authorization server. The secret is sent only to the token endpoint that it publishes."""
    client_id: str = Field(min_length=1, coerce_numbers_to_str=True)
    """The id under which memplane is registered there."""
    client_secret: Secret
    """The secret of that registration."""
    scopes: list[str] = []
    """The scopes to ask for. Without any, the issuer's defaults apply."""
    resource: str | None = None
    """The name to ask tokens for, if it is not the server's `url`."""


class WebhookConfig(BaseModel, extra="forbid", frozen=True):
    """When an action of any tenant begins to wait for approval, memplane posts a signed notice in the format of
    Standard Webhooks. See docs/topics/authority.md.
    """

    url: Secret
    """The URL that the notices are posted to."""
    secret: Secret
    """The key that signs them. Make one with `echo whsec_$(openssl rand -base64 32)`."""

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
    """Each entry is an MCP server, under a name with no dot in it. Give either `command` or `url`. `memplane init`
    writes a first entry for you.
    """

    command: list[str] | None = Field(default=None, min_length=1)
    """A command and its arguments, which start a server over stdio in the configuration's folder. `python` means the
    interpreter that runs memplane. The server's output goes to `state_dir/tool-logs`.
    """
    env: dict[str, str] = Field({}, repr=False)
    """Environment variables for `command`. It inherits only a few others, and none of the cluster's secrets."""
    url: str | None = Field(default=None, pattern="^https?://")
    """The address of a server over HTTP."""
    headers: dict[str, str] = Field({}, repr=False)
    """HTTP headers to send to `url`, such as `Authorization`."""
    oauth: OAuthConfig | None = None
    """OAuth credentials for `url`."""
    read_only: list[str] = []
    """The tools that have no side effects. Every other tool is taken to have some, whatever the server says."""
    idempotency_keys: dict[str, str] = {}
    """`{TOOL: ARGUMENT}`, for each tool that acts only once however often it gets the same key. memplane fills that
    argument with the action's id, so leave it out of the template.
    """
    timeout_s: float = Field(default=60, gt=0, allow_inf_nan=False)
    """How many seconds one call may take. A server that dies is restarted at once, and a silent one after ten minutes.
    """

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
    """Each entry is a model outside the cluster that a template can use. It must offer OpenAI's chat completions, with
    JSON-schema output. **It is sent the task, the recalled memory and whatever the tools return.**
    """

    url: str = Field(pattern="^https?://")
    """The base URL, such as `https://llm.example.com/v1`."""
    model: str
    """The model's name on that server."""
    api_key: SecretStr | None = None
    """The key to send as a bearer token."""
    context_tokens: int = Field(default=32768, ge=1024)
    """The length of the model's context. It decides how much of a tool's result the model is shown."""
    options: dict[str, JsonValue] = {}
    """Fields to add to each request. A null removes a field, as in `{temperature: null}`."""

    @field_validator("api_key", mode="before")
    @classmethod
    def _check_key(cls, key: Any) -> Any:
        if isinstance(key, str) and not ((key := key.strip()).isascii() and key.isprintable()):
            raise ValueError("It holds a line break or more than ASCII. Set it again.")
        return key


class WorkflowsConfig(BaseModel, extra="forbid", frozen=True, hide_input_in_errors=True):
    """Validate with `context={"folder": ...}`, from which relative paths start."""

    state_dir: Path = Field(default=Path("state"), validate_default=True)
    """The folder for the SQLite database, the signing key, `tool-logs`, and `logs`, which is a link to Ray's logs."""
    database: SecretStr | None = None
    """A URL such as `postgresql://USER:PASSWORD@HOST/NAME`. Without one, memplane uses SQLite in `state_dir`."""
    database_connections: int = Field(default=90, ge=1)
    """The most connections that the whole cluster opens to PostgreSQL, whose own default limit is 100. Each ingress
    needs at least 2, each workflow worker 6, and background maintenance 2.
    """
    workers: int = Field(default=1, ge=1, le=64)
    """How many processes run workflows."""
    tools: dict[str, ToolServerConfig] = {}
    """The MCP servers whose tools workflows may call, by name."""
    endpoints: dict[str, EndpointConfig] = {}
    """Models outside the cluster that workflows may use, by name."""
    policy: Annotated[Path | None, NOT_EMPTY] = None
    """A file of Cedar rules, which must permit every tool call. With no policy, every call is denied. See
    docs/topics/templates.md.
    """
    templates: dict[str, TemplateConfig] = {}
    """The kinds of workflow that callers may submit, by name."""
    approval_webhook: WebhookConfig | None = None
    """Where to send a notice when an action waits for approval."""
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
