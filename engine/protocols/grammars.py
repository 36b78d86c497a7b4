"""Refuses structured output whose grammar would take an engine long to compile, or could never be."""

import graphlib
import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from vllm.sampling_params import StructuredOutputsParams

from memplane.wire.errors import ApiError

MAX_CHARS = 512 << 10
MAX_OPTIONAL_PROPERTIES = 500
"""In one object. Compiling takes time by the square of that, so several objects count by the sum of their squares."""


def check_grammar(params: StructuredOutputsParams) -> None:
    """Raises ApiError. What is wrong in other ways is left to vLLM."""
    given = params.json or params.structural_tag
    text = given if isinstance(given, str) else json.dumps(given)
    if sum(map(len, [text, params.regex or "", params.grammar or "", *(params.choice or ())])) > MAX_CHARS:
        raise ApiError(400, f"The schema or grammar has more than {MAX_CHARS:,} characters. Shorten it.")
    objects: list[dict[str, Any]] = []

    def keep(found: dict[str, Any]) -> dict[str, Any]:
        objects.append(found)
        return found

    try:
        whole = json.loads(text, object_hook=keep)
    except (ValueError, RecursionError):
        return
    if sum(_count_optional(each) ** 2 for each in objects) > MAX_OPTIONAL_PROPERTIES**2:
        raise ApiError(
            400,
            f"The schema has too many optional properties: the most is {MAX_OPTIONAL_PROPERTIES} in one object, "
            f"or {MAX_OPTIONAL_PROPERTIES // 2} in each of four. Make some required, or group them in smaller objects.",
        )
    for schema in [whole] if params.json else [each.get("json_schema") for each in objects]:
        if isinstance(schema, dict):
            _refuse_loop(schema)


def _count_optional(schema: dict[str, Any]) -> int:
    properties = schema.get("properties")
    required = schema.get("required")
    if not isinstance(properties, dict):
        return 0
    return len(properties.keys() - map(str, required if isinstance(required, list) else ()))


def _refuse_loop(root: dict[str, Any]) -> None:
    """A schema may hold itself, but may not begin with itself."""
    starts = {id(part): list(map(id, _alternatives(root, part))) for part in _parts(root)}
    try:
        graphlib.TopologicalSorter(starts).prepare()
    except graphlib.CycleError:
        raise ApiError(400, "A `$ref` in the schema leads back to itself, with no value between. Remove it.") from None


def _parts(root: dict[str, Any]) -> Iterator[dict[str, Any]]:
    waiting: list[Any] = [root]
    while waiting:
        if isinstance(part := waiting.pop(), dict):
            yield part
            waiting += part.values()
        elif isinstance(part, list):
            waiting += part


def _alternatives(root: dict[str, Any], part: dict[str, Any]) -> Iterator[Any]:
    for keyword in ("anyOf", "oneOf", "allOf"):
        if isinstance(part.get(keyword), list):
            yield from part[keyword]
    if isinstance(reference := part.get("$ref"), str) and reference.partition("/")[0] == "#":
        with suppress(LookupError, TypeError):
            target: Any = root
            for step in reference.split("/")[1:]:
                target = target[step]
            yield target
