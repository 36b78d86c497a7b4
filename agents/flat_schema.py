"""A JSON Schema of any draft in one plain form, for those who read a schema rather than enforce it.

A flat schema has no `$ref`, `allOf` or `oneOf`, and only the keywords of `_KEPT`. So it may admit more than its source.
"""

import copy
from collections.abc import Callable, Iterator
from functools import reduce
from itertools import product
from typing import Any
from urllib.parse import unquote

from memplane.agents.schemas import Schema, parts_of

MAX_PARTS = 2000
MAX_DEPTH = 24
MAX_BRANCHES = 64
NOTHING: Schema = {"enum": []}
PATTERNS = "patterns"
"""In place of `pattern`: a list, all of which must match."""

_NUMBER = (int, float)
_LOWER_BOUNDS = ("minimum", "exclusiveMinimum", "minLength", "minItems")
_UPPER_BOUNDS = ("maximum", "exclusiveMaximum", "maxLength", "maxItems")
_KEPT: dict[str, Any] = dict.fromkeys((*_LOWER_BOUNDS, *_UPPER_BOUNDS, "multipleOf"), _NUMBER)
_KEPT |= {"type": (str, list), "const": object, "enum": list, "format": str, "required": list, "description": str}


def flattened(schema: Schema) -> Schema:
    """What holds itself, and what lies beyond the limits, admits anything."""
    return _flat(schema, schema, (), iter(range(MAX_PARTS)))


def intersection(first: Schema, second: Schema) -> Schema:
    """Of two flat schemas. Where one schema cannot say what both do, it says what the first does."""
    if NOTHING in (first, second):
        return NOTHING
    merged = second | first
    for keyword in first.keys() & second.keys() & _MERGERS.keys():
        merged[keyword] = _MERGERS[keyword](first[keyword], second[keyword])
    if "properties" in merged:
        names = second.get("properties", {}) | first.get("properties", {})
        merged["properties"] = {name: intersection(_field(first, name), _field(second, name)) for name in names}
    if "prefixItems" in merged:
        places = range(max(len(each.get("prefixItems", ())) for each in (first, second)))
        merged["prefixItems"] = [intersection(_item(first, place), _item(second, place)) for place in places]
    return NOTHING if [] in (merged.get("type"), merged.get("anyOf")) else merged


def as_json_schema(schema: Schema) -> Schema:
    """For a validator."""
    plain = copy.deepcopy(schema)
    for part in parts_of(plain):
        if patterns := part.pop(PATTERNS, None):
            part["allOf"] = [{"pattern": pattern} for pattern in patterns]
    return plain


def types_of(schema: Schema) -> list[str]:
    """Empty if it names none."""
    return _as_list(schema.get("type", []))


def _flat(part: Any, root: Schema, above: tuple[int, ...], budget: Iterator[int]) -> Schema:
    if part is False:
        return NOTHING
    if not isinstance(part, dict) or id(part) in above or len(above) > MAX_DEPTH or next(budget, None) is None:
        return {}

    def flat(inner: Any) -> Schema:
        return _flat(inner, root, (*above, id(part)), budget)

    def held(keyword: str, kind: type) -> Any:
        return part[keyword] if isinstance(part.get(keyword), kind) else kind()

    own = {key: value for key, value in part.items() if isinstance(value, _KEPT.get(key, ()))}
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(own.get(exclusive), bool) and own.pop(exclusive) and bound in own:  # As in draft 4.
            own[exclusive] = own.pop(bound)
    if held("pattern", str):
        own[PATTERNS] = [part["pattern"]]
    if "properties" in part or "required" in own:
        own["properties"] = {name: flat(inner) for name, inner in held("properties", dict).items()}
        for name in own.get("required", ()):
            own["properties"].setdefault(str(name), {})
    if "additionalProperties" in part and "patternProperties" not in part:
        own["additionalProperties"] = flat(part["additionalProperties"])
    first, rest = ("items", "additionalItems") if held("items", list) else ("prefixItems", "items")
    if held(first, list):
        own["prefixItems"] = list(map(flat, part[first]))
    if rest in part:
        own["items"] = flat(part[rest])
    others = [{"anyOf": list(map(flat, part[key]))} for key in ("anyOf", "oneOf") if held(key, list)]
    others += map(flat, held("allOf", list))
    if held("$ref", str):
        others.append(flat(_target(root, part["$ref"])))
    return reduce(intersection, others, own)


def _target(root: Schema, reference: str) -> Any:
    """Only of a pointer into the same document."""
    document, *steps = unquote(reference).split("/")
    target: Any = root if document == "#" else None
    try:
        for step in steps:
            target = target[int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")]
    except (LookupError, TypeError, ValueError):
        return None
    return target


def _field(schema: Schema, name: str) -> Schema:
    return schema.get("properties", {}).get(name, schema.get("additionalProperties", {}))


def _item(schema: Schema, place: int) -> Schema:
    first = schema.get("prefixItems", ())
    return first[place] if place < len(first) else schema.get("items", {})


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _common_types(first: Any, second: Any) -> Any:
    ours, theirs = ([*kinds, "integer"] if "number" in kinds else kinds for kinds in map(_as_list, (first, second)))
    common = [kind for kind in dict.fromkeys(map(str, ours)) if kind in theirs]
    common = [kind for kind in common if kind != "integer" or "number" not in common]
    return common[0] if len(common) == 1 else common


def _common_branches(first: list[Schema], second: list[Schema]) -> list[Schema]:
    if len(first) * len(second) > MAX_BRANCHES:
        return first
    return [both for pair in product(first, second) if (both := intersection(*pair)) != NOTHING]


def _union(first: list[Any], second: list[Any]) -> list[Any]:
    return first + [each for each in second if each not in first]


_MERGERS: dict[str, Callable[[Any, Any], Any]] = {
    **dict.fromkeys(_LOWER_BOUNDS, max),
    **dict.fromkeys(_UPPER_BOUNDS, min),
    "type": _common_types,
    "enum": lambda first, second: [each for each in first if each in second],
    "anyOf": _common_branches,
    "required": _union,
    PATTERNS: _union,
    "items": intersection,
    "additionalProperties": intersection,
}
