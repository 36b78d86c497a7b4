"""A flat schema as vLLM's decoders take it. They refuse a whole request for one keyword that they lack."""

import math
import re
from typing import Any

from memplane.agents.flat_schema import NOTHING, PATTERNS, as_json_schema, intersection, types_of
from memplane.agents.patterns import is_linear
from memplane.agents.schemas import KEYWORDS_OF_TYPE, Schema
from memplane.agents.validation import fitting

MAX_BOUND = 2**53
_FORMATS = ("date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uri", "uuid")
_ROUNDING = {"minimum": math.ceil, "exclusiveMinimum": math.floor, "maximum": math.floor, "exclusiveMaximum": math.ceil}
_TOKEN = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|\(\?<\w+>|\(\?.|.", re.DOTALL)
_ANCHOR_OR_FLAG = re.compile(r"[$^]|\\[bBAz]|\(\?[^:]")


def decodable(schema: Schema) -> Schema:
    """It admits what the schema does, or less where that is harmless. The gate checks what it cannot say."""
    if "const" in schema:
        return {"const": schema["const"]}
    if "enum" in schema:
        rest = as_json_schema({key: value for key, value in schema.items() if key != "enum"})
        return {"enum": fitting(rest, schema["enum"])}
    if "anyOf" in schema:  # A decoder ignores what stands beside it.
        rest = {key: value for key, value in schema.items() if key != "anyOf"}
        branches = [decodable(intersection(branch, rest)) for branch in schema["anyOf"]]
        branches = [branch for branch in branches if branch != NOTHING] or [dict(NOTHING)]
        return {"anyOf": branches} if len(branches) > 1 else branches[0]
    kinds = types_of(schema) or [kind for kind, key in (("object", "properties"), ("array", "items")) if key in schema]
    result: Schema = {"type": kinds[0] if len(kinds) == 1 else kinds} if kinds else {}
    for kind in kinds:
        if kind in _RULES_OF_TYPE:
            result |= _RULES_OF_TYPE[kind](schema)
    return result


def whole_match(pattern: str) -> str | None:
    """As a decoder reads a pattern: from the first character to the last. None if that takes more than it has."""
    tokens = ["(?:" if re.fullmatch(r"\(\?<\w+>", token) else token for token in _TOKEN.findall(pattern)]
    before = "" if tokens[:1] == ["^"] else ".*"
    after = "" if tokens[-1:] == ["$"] else ".*"
    body = tokens[0 if before else 1 : None if after else -1]
    if not is_linear(pattern) or any(_ANCHOR_OR_FLAG.fullmatch(token) for token in body):
        return None
    inner = f"(?:{''.join(body)})" if "|" in body else "".join(body)
    return f"^{before}{inner}{after}$"


def _string(schema: Schema) -> Schema:
    rules = _taken(schema, "minLength", "maxLength")
    patterns = [whole for pattern in schema.get(PATTERNS, ()) if (whole := whole_match(pattern))]
    if len(patterns) > 1:
        return rules | {"allOf": [{"pattern": pattern} for pattern in patterns]}
    if patterns:
        if "\\p" in patterns[0].lower():  # XGrammar would match the letter p. vLLM gives a length to llguidance.
            rules.setdefault("minLength", 0)
        return rules | {"pattern": patterns[0]}
    return rules | (_taken(schema, "format") if schema.get("format") in _FORMATS else {})


def _number(schema: Schema) -> Schema:
    return {key: value for key, value in schema.items() if key in KEYWORDS_OF_TYPE["number"] and abs(value) < MAX_BOUND}


def _integer(schema: Schema) -> Schema:
    return {key: _ROUNDING[key](value) if key in _ROUNDING else value for key, value in _number(schema).items()}


def _array(schema: Schema) -> Schema:
    rules = _taken(schema, "minItems", "maxItems")
    if "prefixItems" in schema:
        rules["prefixItems"] = list(map(decodable, schema["prefixItems"]))
    if "items" in schema:
        is_closed = "prefixItems" in schema and schema["items"] == NOTHING
        rules["items"] = False if is_closed else decodable(schema["items"])
    return rules


def _object(schema: Schema) -> Schema:
    rules: Schema = {}
    if "properties" in schema:
        required = schema.get("required", [])
        fields = {name: decodable(field) for name, field in schema["properties"].items()}
        rules["properties"] = {name: field for name, field in fields.items() if field != NOTHING or name in required}
        rules["required"] = [name for name in fields if name in required]
    if "additionalProperties" in schema:
        others = decodable(schema["additionalProperties"])
        rules["additionalProperties"] = False if others == NOTHING else others or True
    return rules


def _taken(schema: Schema, *keywords: str) -> dict[str, Any]:
    return {keyword: schema[keyword] for keyword in keywords if keyword in schema}


_RULES_OF_TYPE = {"string": _string, "number": _number, "integer": _integer, "array": _array, "object": _object}
