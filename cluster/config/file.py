"""Reads the configuration from YAML, and turns whatever is wrong with it into one line."""

import difflib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, get_args

import yaml
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from memplane.cluster.config.schema import Config, ConfigError

MAX_FILE_BYTES = 4 << 20
MAX_VALUES = 500_000  # Counted after anchors are expanded.
MAX_DEPTH = 48
Location = Sequence[int | str]
_EXPANSION = re.compile(r"\$\$\{|\$\{(?:(?P<name>\w+)(?::-(?P<fallback>(?:[^}$]|\$(?!\{))*+))?\})?")


def load_config(path: Path | None) -> Config:
    if path is None:
        return Config()
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise ConfigError(f"it is larger than {MAX_FILE_BYTES >> 20} MiB. Give the YAML configuration file.")
        if (document := yaml.load(content, _Loader)) is None:
            raise ConfigError("it is empty. Write it again or, for the defaults and no keys, give no file.")
        return validate(document, path.absolute().parent)
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}. Check the path.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = 'Correct the YAML: indent with spaces, and quote values such as "${KEY}".'
        raise ConfigError(f"{path}, line {line}: {error.problem}. {hint}") from None
    except yaml.YAMLError:
        raise ConfigError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except RecursionError:
        raise ConfigError(f"{path}: it nests deeper than {MAX_DEPTH} levels. Flatten it.") from None
    except (ConfigError, ValueError, RuntimeError) as error:  # The last is from a path such as ~nobody.
        raise ConfigError(f"{path}: {error}") from None


def validate(document: Any, folder: Path) -> Config:
    if not isinstance(document, dict):
        raise ConfigError("it must hold keys such as `models:` and `pool:`, each at the start of a line.")
    if any(str(key).lower() == "tenants" and value is None for key, value in document.items()):
        raise ConfigError("`tenants` is empty, so nobody would need a key. Add a tenant, or remove that line.")
    document = _expand(document, iter(range(MAX_VALUES)), 0)
    while True:
        try:
            return Config.model_validate(document, context={"folder": folder})
        except ValidationError as error:
            problems = error.errors()
        if not sum(_mend(document, problem) for problem in problems):
            # A misspelt key is also a missing one, and the first says more.
            raise ConfigError(_describe(min(problems, key=lambda problem: problem["type"] != "extra_forbidden")))


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:  # YAML would silently keep the second.
                    raise ConfigError(f"line {key.start_mark.line + 1} gives `{key.value}` a second time. Merge them.")
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def _expand(value: Any, budget: Iterator[int], depth: int) -> Any:
    """A copy with ${VARIABLE} filled in, within the limits of size and depth."""
    if depth > MAX_DEPTH:
        raise RecursionError
    if next(budget, None) is None:
        raise ConfigError(f"it holds more than {MAX_VALUES} values. Use fewer anchors.")
    if isinstance(value, dict):
        return {key: _expand(item, budget, depth + 1) for key, item in value.items()}
    if isinstance(value, list):
        return [_expand(item, budget, depth + 1) for item in value]
    return _EXPANSION.sub(_variable, value) if isinstance(value, str) else value


def _variable(match: re.Match[str]) -> str:
    if match[0] == "$${":
        return "${"
    if (name := match["name"]) is None:  # The text is not shown, since it may be a secret.
        raise ConfigError("a `${` begins neither ${NAME} nor ${NAME:-fallback}. Correct it, or write $${ for the text.")
    if match["fallback"] is not None:
        return os.environ.get(name) or match["fallback"]
    if name not in os.environ:
        raise ConfigError(f"it uses {match[0]}, which is not set. Run `export {name}=...` first.")
    return os.environ[name]


def _mend(document: Any, problem: ErrorDetails) -> bool:
    """Put right what has one meaning only: a key or a choice in other letter case, or a section left empty."""
    location = problem["loc"]
    given = problem["input"]
    try:
        for step in location[:-1]:
            document = document[step]
        last = location[-1]
        document[last]
    except (KeyError, IndexError, TypeError):
        return False
    if problem["type"] == "extra_forbidden":
        key = str(last).lower()
        if key in document or key not in _fields_at(location[:-1]):
            return False
        document[key] = document.pop(last)
    elif problem["type"] == "literal_error" and isinstance(given, str) and given != given.lower():
        document[last] = given.lower()
    elif problem["type"] == "empty_guard":
        return False
    elif given is None and document[last] is None and last in _fields_at(location[:-1]):
        del document[last]
    else:
        return False
    return True


def _describe(problem: ErrorDetails) -> str:
    location = problem["loc"]
    where = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in location).lstrip(".")
    if problem["type"] == "extra_forbidden":
        nearest = difflib.get_close_matches(str(location[-1]).lower(), _fields_at(location[:-1]), 1, 0)
        return f"`{where}` is not a known key." + "".join(f" The nearest is `{key}`." for key in nearest)
    if problem["type"] == "missing":
        return f"`{where}` is missing. Add it."
    message = problem["msg"].removeprefix("Value error, ").rstrip(".")
    message = re.sub(r"a valid dictionary.*", "keys with values", message)
    return f"{where}: {message}." if where else f"{message}."


def _fields_at(location: Location) -> list[str]:
    models: list[type[BaseModel]] = [Config]
    for step in location:  # Steps that name no field are list indices, or names that the user chose.
        if fields := [model.model_fields[step] for model in models if step in model.model_fields]:
            models = [model for field in fields for model in _models_in(field.annotation)]
    return [name for model in models for name in model.model_fields]


def _models_in(annotation: Any) -> list[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return [annotation]
    return [model for argument in get_args(annotation) for model in _models_in(argument)]
