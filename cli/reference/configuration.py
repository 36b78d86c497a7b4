"""docs/reference/configuration.md, from the configuration's pydantic models and the docstrings under their fields."""

import ast
import inspect
from collections.abc import Iterator, Sequence
from decimal import Decimal
from itertools import pairwise
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel, ByteSize, SecretStr
from pydantic.fields import FieldInfo

from memplane.agents.template import ApprovalConfig
from memplane.cli.reference.markdown import bounds, choices, described, link, table
from memplane.cluster.config.schema import Config
from memplane.engine.config import ReplicaRange, Replicas

Section = tuple[str, type[BaseModel]]
"""Its path, such as pool.disks[], and its model."""
_TYPE_NAMES: dict[Any, str] = {
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "text",
    SecretStr: "text",
    Decimal: "amount",
    Path: "path",
    ByteSize: "size",
}
# What a validator accepts in place of the section.
_SHORTHANDS: dict[Any, str] = {Replicas: "integer", ReplicaRange: "integer", ApprovalConfig: "boolean"}
# What stands for the names that the user chooses under a key, if not NAME.
_PLACEHOLDERS = {"quotas": "TENANT", "totals": "ARGUMENT"}


def blocks() -> Iterator[str]:
    yield "## Top-level keys"
    yield from _keys(Config, "")


def _keys(model: type[BaseModel], prefix: str) -> Iterator[str]:
    """The model's table, and then each section within it."""
    rows = []
    sections: list[Section] = []
    for name, docstring in _docstrings(model).items():
        field = model.model_fields[name]
        path = prefix + name
        kind = _type(field.annotation, field.metadata, path, sections)
        rows.append([f"`{name}`", kind, _default(field), described(docstring, f"The key {path}")])
    yield table(["Key", "Type", "Default", "Meaning"], rows)
    for path, section in sections:
        yield f"{'###' if prefix else '##'} `{path}`"
        if section.__doc__:
            yield described(section.__doc__, f"The section {path}")
        yield from _keys(section, f"{path}.")


def _docstrings(model: type[BaseModel]) -> dict[str, str | None]:
    """By field, the model's own before those that it inherits. Python keeps these only in the source."""
    found: dict[str, str | None] = {}
    for owner in model.__mro__[: model.__mro__.index(BaseModel)]:
        (definition,) = ast.parse(inspect.getsource(owner)).body
        assert isinstance(definition, ast.ClassDef)
        for statement, following in pairwise([*definition.body, None]):
            if isinstance(statement, ast.AnnAssign) and ast.unparse(statement.target) in model.model_fields:
                docstring = ast.literal_eval(following.value) if isinstance(following, ast.Expr) else None
                found.setdefault(ast.unparse(statement.target), docstring)
    return found


def _type(annotation: Any, metadata: Sequence[Any], path: str, sections: list[Section]) -> str:
    """In words. Adds the section that it holds, if any, to `sections`."""
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if origin is Annotated:
        field = FieldInfo.from_annotation(annotation)
        return _type(field.annotation, [*metadata, *field.metadata], path, sections)
    if origin in (Union, UnionType):
        return " or ".join(_type(each, metadata, path, sections) for each in arguments if each is not NoneType)
    if origin is Literal:
        return choices(arguments)
    if origin in (list, frozenset):
        most = _constraint(metadata, "max_length")
        return f"list of {_type(arguments[0], [], f'{path}[]', sections)}" + (f", up to {most:,}" if most else "")
    if origin is dict:
        if not _is_section(arguments[1]):
            return "map"
        placeholder = _PLACEHOLDERS.get(path.rpartition(".")[2], "NAME")
        return f"map of {_type(arguments[1], [], f'{path}.{placeholder}', sections)}"
    if _is_section(annotation):
        sections.append((path, annotation))
        name = link(path, "sections" if path.endswith("[]") or path.rpartition(".")[2].isupper() else "section")
        return f"{_SHORTHANDS[annotation]} or {name}" if annotation in _SHORTHANDS else name
    above = _constraint(metadata, "gt")
    limits = bounds(_constraint(metadata, "ge"), _constraint(metadata, "le")) if above is None else f"above {above}"
    return ", ".join(filter(None, [_TYPE_NAMES[annotation], limits]))


def _is_section(annotation: Any) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, BaseModel)


def _constraint(metadata: Sequence[Any], name: str) -> Any:
    return next((getattr(each, name) for each in metadata if hasattr(each, name)), None)


def _default(field: FieldInfo) -> str:
    """A factory is never called, since it may look at this machine."""
    if field.is_required():
        return "required"
    value = field.default
    if field.default_factory or isinstance(value, BaseModel) or value in (None, "", [], {}):
        return ""
    if isinstance(value, ByteSize):
        return f"`{value.human_readable().replace('.0', '')}`"
    if isinstance(value, bool):
        return f"`{str(value).lower()}`"
    if isinstance(value, frozenset):
        return f"`[{', '.join(sorted(value))}]`"
    return f"`{value}`"
