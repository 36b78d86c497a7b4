"""JSON Schema as templates use it: a keyword is enforced or refused, never ignored."""

import difflib
import json
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any

from jsonschema import Draft202012Validator, SchemaError, ValidationError, validators
from jsonschema.exceptions import best_match
from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

Schema = dict[str, Any]
Check = Callable[[Any], str | None]
"""Says what is wrong with a value, if anything is."""

CHECKS = "memplane:checks"
"""The keyword under which a schema of ours may hold a tuple of Checks. No JSON document can."""

_NOTES = {"title", "description", "examples", "default"}
_READ_BY_OTHER_KEYWORDS = {"then", "else", "minContains", "maxContains"}
_KEYWORDS = (set(Draft202012Validator.VALIDATORS) | _NOTES | _READ_BY_OTHER_KEYWORDS) - {"$ref", "$dynamicRef"}
_IMPLIED_TYPES = {
    "string": {"pattern", "format", "minLength", "maxLength"},
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
    "array": {"items", "prefixItems", "contains", "minItems", "maxItems", "uniqueItems"},
    "object": {"properties", "patternProperties", "additionalProperties", "propertyNames", "required"},
}
_FORMATS = Draft202012Validator.FORMAT_CHECKER
_ESCAPE_CLASS_OR_END = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|\$")
_NO_DOCUMENTS: Registry[Any] = Registry()  # So that a `$ref` in a tool's schema is never fetched from the network.


def _compile(pattern: str) -> re.Pattern[str]:
    # As the standard has it. Left to Python, `$` admits a trailing newline and `\d` the digits of any script.
    exact = _ESCAPE_CLASS_OR_END.sub(lambda part: r"\Z" if part[0] == "$" else part[0], pattern)
    try:
        return re.compile(exact, re.ASCII)
    except (re.error, ValueError) as error:
        raise re.error(f"the pattern {pattern!r} cannot be checked ({error})") from None


def _pattern(validator: Any, pattern: str, value: Any, schema: Schema) -> Iterator[ValidationError]:
    if isinstance(value, str) and not _compile(pattern).search(value):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _checks(validator: Any, checks: Any, value: Any, schema: Schema) -> Iterator[ValidationError]:
    for check in checks if isinstance(checks, tuple) else ():
        if problem := check(value):
            yield ValidationError(f"{value!r} {problem}")


_Validator = validators.extend(Draft202012Validator, {"pattern": _pattern, CHECKS: _checks})


def parts_of(schema: Schema) -> Iterator[Schema]:
    """The schema and those within it. The caller may change each as it comes."""
    parts: list[Any] = [schema]
    while parts:
        if isinstance(part := parts.pop(), dict):
            yield part
            parts += DRAFT202012.subresources_of(part)


def imply_types(schema: Schema) -> Schema:
    """Change the operator's schema so that `maximum` admits only numbers, and so on. The standard would pass "5000"."""
    parts: list[Any] = [schema]
    while parts:
        if isinstance(part := parts.pop(), dict):
            if kinds := [kind for kind, keywords in _IMPLIED_TYPES.items() if not keywords.isdisjoint(part)]:
                part.setdefault("type", kinds[0] if len(kinds) == 1 else kinds)
            # Under these two, a stricter part could make a laxer whole.
            parts += DRAFT202012.subresources_of({key: part[key] for key in part.keys() - {"not", "if"}})
    return schema


def check_schema(schema: Schema, own_keywords: Collection[str] = ()) -> Schema:
    """Return the operator's schema, or raise ValueError if some part of it would not be enforced."""
    _check_keywords(schema, own_keywords)
    try:
        json.dumps(schema, allow_nan=False)
        Draft202012Validator.check_schema(schema)
    except (TypeError, ValueError):
        raise ValueError("A schema holds a date, NaN or another value that JSON lacks. Put it in quotes.") from None
    except SchemaError as error:
        raise ValueError(f"Not a valid JSON Schema at {error.json_path}: {error.message}. Correct it.") from None
    for part in parts_of(schema):
        _check_keywords(part, own_keywords)
        if "format" in part and part["format"] not in _FORMATS.checkers:
            raise ValueError(f"The format '{part['format']}' cannot be checked. Use a pattern instead.")
        try:
            _compile(part.get("pattern", ""))
        except re.error as error:
            raise ValueError(f"In a schema, {error}. Write it another way.") from None
    return schema


def _check_keywords(schema: Schema, own_keywords: Collection[str]) -> None:
    for keyword in schema:
        if keyword not in _KEYWORDS and keyword not in own_keywords:
            known = {name.lower(): name for name in (*_KEYWORDS, *own_keywords)}
            near = difflib.get_close_matches(str(keyword).lower(), known, n=1, cutoff=0.7)
            fix = f"Did you mean '{known[near[0]]}'?" if near else "Remove it."
            raise ValueError(f"'{keyword}' is not a supported keyword here. {fix}")


def violation(schema: Schema, value: Any) -> str | None:
    """How the value breaks the schema, or None if it fits."""
    try:
        error = best_match(_Validator(schema, format_checker=_FORMATS, registry=_NO_DOCUMENTS).iter_errors(value))
    except (re.error, Unresolvable) as problem:  # Only in a tool's own schema, which `check_schema` has not seen.
        return str(problem)[:200]
    if error is None:
        return None
    message = error.message if len(error.message) <= 200 else f"{error.message[:60]} ... {error.message[-120:]}"
    return f"{message} at {error.json_path}" if error.path else message
