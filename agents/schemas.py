"""JSON Schema as templates use it: a keyword is enforced or refused, never ignored."""

import difflib
import json
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from jsonschema_rs import Draft202012Validator, ValidationError, meta

from memplane.agents.patterns import LINEAR, Undecided, compile_pattern

Schema = dict[str, Any]

KEYWORDS_OF_TYPE = {
    "string": {"pattern", "format", "minLength", "maxLength"},
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
    "array": {"items", "prefixItems", "contains", "minItems", "maxItems", "uniqueItems"},
    "object": {"properties", "patternProperties", "additionalProperties", "propertyNames", "required"},
}
_HOLD_A_SCHEMA = (
    "items", "contains", "additionalProperties", "propertyNames", "unevaluatedItems", "unevaluatedProperties",
    "not", "if", "then", "else",
)  # fmt: skip
_HOLD_A_LIST = ("allOf", "anyOf", "oneOf", "prefixItems")
_HOLD_A_MAP = ("properties", "patternProperties", "dependentSchemas")
_KEYWORDS = {
    "type", "const", "enum", "minContains", "maxContains", "minProperties", "maxProperties", "dependentRequired",
    "title", "description", "examples", "default",
}.union(_HOLD_A_SCHEMA, _HOLD_A_LIST, _HOLD_A_MAP, *KEYWORDS_OF_TYPE.values())  # fmt: skip


def parts_of(schema: Schema, *, but_under: Collection[str] = ()) -> Iterator[Schema]:
    """The schema and those within it. The caller may change each as it comes."""
    parts: list[Any] = [schema]
    while parts:
        part = parts.pop()
        if not isinstance(part, dict):
            continue
        yield part
        for keyword, held in part.items():
            if keyword in _HOLD_A_SCHEMA and keyword not in but_under:
                parts.append(held)
            elif keyword in _HOLD_A_LIST and isinstance(held, list):
                parts += held
            elif keyword in _HOLD_A_MAP and isinstance(held, dict):
                parts += held.values()


def path_of(steps: Iterable[str | int]) -> str:
    return "$" + "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps)


def imply_types(schema: Schema) -> Schema:
    """Change the operator's schema so that `maximum` admits only numbers, and so on. The standard would pass "5000"."""
    for part in parts_of(schema, but_under=("not", "if")):  # Under these, a stricter part could make a laxer whole.
        if kinds := [kind for kind, keywords in KEYWORDS_OF_TYPE.items() if not keywords.isdisjoint(part)]:
            part.setdefault("type", kinds[0] if len(kinds) == 1 else kinds)
    return schema


def check_schema(schema: Schema, own_keywords: Collection[str] = ()) -> Schema:
    """Return the operator's schema, or raise ValueError if some part of it would not be enforced."""
    for part in parts_of(schema):
        _check_keywords(part, own_keywords)
    try:
        json.dumps(schema, allow_nan=False)
        meta.validate(schema)
    except ValidationError as error:
        where = path_of(error.instance_path)
        raise ValueError(f"Not a valid JSON Schema at {where}: {error.message}. Correct it.") from None
    except (TypeError, ValueError):
        raise ValueError("A schema holds a date, NaN or another value that JSON lacks. Put it in quotes.") from None
    for part in parts_of(schema):
        if "format" in part and not _compiles({"format": part["format"]}):
            raise ValueError(f"The format '{part['format']}' cannot be checked. Use a pattern instead.")
        for pattern in part.get("patternProperties", ()):
            if not _compiles({"pattern": pattern}):
                raise ValueError(f"The pattern {pattern!r} cannot be checked on keys. Write it with no lookaround.")
        try:
            compile_pattern(part.get("pattern", ""))
        except Undecided as error:
            raise ValueError(f"In a schema, {error}. Write it another way.") from None
    return schema


def _compiles(schema: Schema) -> bool:
    try:
        Draft202012Validator(schema, validate_formats=True, ignore_unknown_formats=False, pattern_options=LINEAR)
    except ValidationError:
        return False
    return True


def _check_keywords(schema: Schema, own_keywords: Collection[str]) -> None:
    for keyword in schema:
        if keyword not in _KEYWORDS and keyword not in own_keywords:
            known = {name.lower(): name for name in (*_KEYWORDS, *own_keywords)}
            near = difflib.get_close_matches(str(keyword).lower(), known, n=1, cutoff=0.7)
            fix = f"Did you mean '{known[near[0]]}'?" if near else "Remove it."
            raise ValueError(f"'{keyword}' is not a supported keyword here. {fix}")
