"""The form of an argument: a JSON Schema that may also hold our own keywords."""

import copy
import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

from memplane.agents.authority import guards
from memplane.agents.flat_schema import flattened
from memplane.agents.schemas import Schema, check_schema, imply_types, parts_of
from memplane.agents.validation import Check, violation
from memplane.agents.workflow import MAX_LINE_CHARS

Results = Callable[[str], list[Any]]
"""What a tool has returned so far in this workflow."""

_HOST = re.compile(r"([A-Za-z0-9.-]+|\[[0-9A-Fa-f:]+\])(:[0-9]+)?")
_BOM = "\ufeff"  # A server that reads a file may pass it on.
_BOUNDS = ("minimum", "maximum")
_SOURCES = ({"tool": str, "path": str}, {"tool": str, "path": str, "lines": bool})
_OWN_KEYWORDS: dict[str, tuple[Callable[[Any], bool], str]] = {
    "parameter": (lambda name: isinstance(name, str), "the name of one of the template's parameters"),
    "from": (
        lambda source: isinstance(source, dict) and {key: type(item) for key, item in source.items()} in _SOURCES,
        "a tool and a path, as in {tool: SERVER.TOOL, path: $.name}, and perhaps `lines: true`",
    ),
    "under": (lambda root: isinstance(root, str) and root.isprintable() and root != "", "a folder"),
    "hosts": (
        lambda hosts: isinstance(hosts, list) and all(isinstance(h, str) and _HOST.fullmatch(h) for h in hosts),
        "a list of exact hosts, in ASCII, as in [example.com, 'example.org:8443']",
    ),
    "links": (lambda allowed: allowed is False, "only false"),
    "origin": (lambda origin: isinstance(origin, str) and origin.lower() == "trusted", "only `trusted`"),
    "decimal": (lambda places: type(places) is int and 0 <= places <= 9, "a number of places from 0 to 9"),
    "optional": (lambda is_optional: isinstance(is_optional, bool), "true or false"),
}
_ONLY_AT_THE_TOP = ("decimal", "optional")


@dataclass(frozen=True)
class CheckContext:
    """What a form is judged against."""

    task: str
    parameters: Mapping[str, Any]
    folder: Path
    results: Results
    untrusted: bool
    """The call was written by someone who may have read untrusted text."""


def check_form(form: Schema) -> Schema:
    """Return the operator's form, or raise ValueError if some part of it would not be enforced."""
    check_schema({k: v for k, v in form.items() if "decimal" not in form or k not in _BOUNDS}, _OWN_KEYWORDS)
    for part in parts_of(form):
        for keyword, (fits, wanted) in _OWN_KEYWORDS.items():
            if keyword in part and not fits(part[keyword]):
                raise ValueError(f"`{keyword}` takes {wanted}.")
            if keyword in part and keyword in _ONLY_AT_THE_TOP and part is not form:
                raise ValueError(f"`{keyword}` applies to a whole argument. Move it to the top of its form.")
        if len(pins := sorted(part.keys() & {"parameter", "from", "const", "enum"})) > 1:
            raise ValueError(f"{pins} cannot be combined. For a choice, list them under `anyOf`.")
        if "from" in part:
            steps_of(part["from"]["path"])
    if "decimal" in form:
        if odd := sorted(form.keys() & {"exclusiveMinimum", "exclusiveMaximum", "multipleOf"}):
            raise ValueError(f"`{odd[0]}` cannot be combined with `decimal`. Use `minimum` and `maximum`.")
        if any(guards.as_decimal(form[bound]) is None for bound in _BOUNDS if bound in form):
            raise ValueError('The bounds of a decimal are plain numbers. Write them as in "0.01".')
    return form


def mentions(form: Schema, keyword: str) -> Iterator[Any]:
    return (part[keyword] for part in parts_of(form) if keyword in part)


def pin_parameters(form: Schema, parameters: Mapping[str, Any]) -> Schema:
    pinned = copy.deepcopy(form)
    for part in parts_of(pinned):
        if "parameter" in part:
            part["const"] = parameters[part.pop("parameter")]
    return pinned


def form_violation(form: Schema, facts: CheckContext, value: Any) -> str | None:
    """How the value breaks the pinned form, at this point of the workflow."""
    least, most = _decimal_bounds(form)
    checks: dict[str, Check] = {
        "decimal": lambda places, each: guards.decimal_problem(places, least, most, each),
        "under": lambda root, each: guards.path_problem(facts.folder, root, each),
        "hosts": guards.host_problem,
        "links": lambda _, each: guards.link_problem(each),
    }
    if facts.untrusted:
        checks["origin"] = lambda _, each: guards.origin_problem(facts.task, facts.parameters, each)
    return violation(_filled(form, facts), value, checks)


def guidance(form: Schema, facts: CheckContext) -> Schema:
    """As much of the pinned form as a flat schema can tell a model."""
    schema = _filled(form, facts)
    for part in parts_of(schema):
        if "under" in part:
            part["type"] = "string"
            part.setdefault("pattern", "^/.*$")
    if "decimal" in form and "enum" not in schema:  # It may be text or a number, as the tool's own schema says.
        least, most = _decimal_bounds(form)
        fraction = rf"(\.[0-9]{{1,{form['decimal']}}})?" if form["decimal"] else ""
        schema.setdefault("pattern", rf"^{'-?' if least < 0 else ''}(0|[1-9][0-9]{{0,11}}){fraction}$")
        schema |= {key: float(bound) for key, bound in zip(_BOUNDS, (least, most), strict=True) if bound is not None}
    return flattened(schema)


def _filled(form: Schema, facts: CheckContext) -> Schema:
    schema = copy.deepcopy(form)
    for part in parts_of(schema):
        if "from" in part:
            part["enum"] = _found(facts.results, **part.pop("from"))
    for bound in _BOUNDS if "decimal" in form else ():
        schema.pop(bound, None)
    return imply_types(schema)


def _decimal_bounds(form: Schema) -> tuple[Decimal, Decimal | None]:
    return guards.as_decimal(form.get("minimum")) or Decimal(0), guards.as_decimal(form.get("maximum"))


def steps_of(path: str) -> list[str]:
    root, *steps = path.replace("[*]", ".*").split(".")
    if root != "$" or not all(step == "*" or step.replace("-", "_").isidentifier() for step in steps):
        raise ValueError(f"The path '{path}' is not supported. Use only .name and [*], as in $.orders[*].id.")
    return steps


def _found(results: Results, tool: str, path: str, lines: bool = False) -> list[Any]:
    values = list(map(_structured, results(tool)))
    for step in steps_of(path):
        if step == "*":
            values = [item for value in values if isinstance(value, list) for item in value]
        else:
            values = [value[step] for value in values if isinstance(value, dict) and step in value]
    if lines:
        return [line for value in values if isinstance(value, str) for line in _lines(value)]
    return [value for value in values if value is not None]


def _lines(text: str) -> list[str]:
    lines = re.split(r"\r?\n", text.removeprefix(_BOM))
    return [line for line in lines if line.strip() and len(line) <= MAX_LINE_CHARS]


def _structured(result: Any) -> Any:
    """Many servers send their JSON as text."""
    text = result.removeprefix(_BOM).lstrip() if isinstance(result, str) else ""
    try:
        return json.loads(text, parse_constant=str) if text.startswith(("{", "[")) else result
    except (ValueError, RecursionError):
        return result
