"""The `tools`, `policy` and `templates` keys of the configuration."""

import sys
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, Field, PrivateAttr, ValidationInfo, field_validator, model_validator

from memplane.agents.schemas import Schema, check_schema, violation

ToolName = Annotated[str, Field(description="SERVER.TOOL")]


def _folder(context: dict[str, Any] | None) -> Path:
    return Path((context or {}).get("folder", ".")).absolute()


class ToolServerConfig(BaseModel, extra="forbid", frozen=True):
    command: list[str] | None = Field(None, min_length=1)
    url: str | None = Field(None, pattern="^https?://")
    env: dict[str, str] = Field({}, repr=False)
    read_only: list[str] = []
    """Every other tool has side effects, whatever the server says of it."""
    timeout_s: float = Field(60, gt=0, allow_inf_nan=False)
    _folder: Path = PrivateAttr()

    def model_post_init(self, context: Any) -> None:
        self._folder = _folder(context)  # type: ignore[misc]  # Private attributes are not frozen.

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.command is None) == (self.url is None):
            raise ValueError("A tool server is either started or reached. Give it `command` or `url`, and not both.")
        if self.url and self.env:
            raise ValueError("`env` reaches only a server that is started by `command`. Remove it.")
        return self

    @property
    def folder(self) -> Path:
        """The server's working directory: the configuration file's folder."""
        return self._folder

    @property
    def argv(self) -> list[str]:
        assert self.command
        return [sys.executable, *self.command[1:]] if self.command[0] == "python" else self.command


class Source(BaseModel, extra="forbid", frozen=True):
    """Where in another tool's result an argument's permitted values are."""

    tool: ToolName
    path: str

    @field_validator("path")
    @classmethod
    def _check_path(cls, path: str) -> str:
        root, *steps = path.replace("[*]", ".*").split(".")
        if root != "$" or not all(step == "*" or step.replace("-", "_").isidentifier() for step in steps):
            raise ValueError(f"The path '{path}' is not supported. Use only .name and [*], as in $.orders[*].id.")
        return path


def _check_argument(form: Schema) -> Schema:
    if "parameter" not in form and "from" not in form:
        return check_schema(form)
    if len(form) > 1:
        raise ValueError(f"{sorted(map(str, form))} cannot be combined. Give `parameter`, `from` or a JSON Schema.")
    if "parameter" in form and not isinstance(form["parameter"], str):
        raise ValueError("`parameter` takes the name of one of the template's parameters.")
    if "from" in form:
        if not isinstance(form["from"], dict) or set(form["from"]) != {"tool", "path"}:
            raise ValueError("`from` takes a tool and a path. Write {from: {tool: SERVER.TOOL, path: $.name}}.")
        Source.model_validate(form["from"])
    return form


def _refuse_unsupported(given: Any, *keys: str) -> Any:
    for key in keys:
        if isinstance(given, dict) and key in given:
            raise ValueError(f"`{key}` is not supported in this version, and so would not be enforced. Remove it.")
    return given


class RuleConfig(BaseModel, extra="forbid", frozen=True):
    tool: ToolName
    arguments: dict[str, Annotated[Schema, AfterValidator(_check_argument)]] = {}
    """Each is a JSON Schema, `{parameter: NAME}` or `{from: {tool, path}}`. A call gives these and no others."""
    max_calls: int | None = Field(None, ge=1, strict=True)

    @model_validator(mode="before")
    @classmethod
    def _check(cls, given: Any) -> Any:
        return _refuse_unsupported(given, "totals", "approval")


class TemplateConfig(BaseModel, extra="forbid", frozen=True):
    model: str | None = None
    parameters: dict[str, Annotated[Schema, AfterValidator(check_schema)]] = {}
    allow: list[RuleConfig] = []

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, given: Any) -> Any:
        return _refuse_unsupported(given, "capsules")

    @model_validator(mode="after")
    def _check(self) -> Self:
        for name, schema in self.parameters.items():
            if "default" in schema and (problem := violation(schema, schema["default"])):
                raise ValueError(f"The default of '{name}' breaks its own schema: {problem}. Correct one of them.")
        tools = [rule.tool for rule in self.allow]
        for rule in self.allow:
            if tools.count(rule.tool) > 1:
                raise ValueError(f"{rule.tool} has more than one rule. Merge them.")
            for name, form in rule.arguments.items():
                if "parameter" in form and form["parameter"] not in self.parameters:
                    raise ValueError(
                        f"The argument '{name}' of {rule.tool} names the unknown parameter '{form['parameter']}'. "
                        f"Add it under `parameters`, which has {list(self.parameters)}."
                    )
                if "from" in form and form["from"]["tool"] not in tools:
                    raise ValueError(
                        f"The argument '{name}' of {rule.tool} comes from {form['from']['tool']}, "
                        "which this template does not allow. Add a rule for it."
                    )
        return self


class WorkflowsConfig(BaseModel, extra="forbid", frozen=True):
    """Validate with `context={"folder": ...}`, from which relative paths start."""

    tools: dict[str, ToolServerConfig] = {}
    policy: Path | None = None
    templates: dict[str, TemplateConfig] = {}
    _policy_text: str | None = PrivateAttr(None)

    @field_validator("policy")
    @classmethod
    def _resolve(cls, policy: Path | None, info: ValidationInfo) -> Path | None:
        return policy and _folder(info.context) / policy.expanduser()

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
        if self.policy and self._policy_text is None:
            self._policy_text = _read_policy(self.policy)  # type: ignore[misc]
        return self

    @property
    def policy_text(self) -> str:
        """The policy as it was when checked, so that a restarted worker enforces the same one."""
        return self._policy_text or ""

    def is_read_only(self, tool: ToolName) -> bool:
        server, _, name = tool.partition(".")
        return server in self.tools and name in self.tools[server].read_only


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
