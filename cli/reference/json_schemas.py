"""Puts the JSON Schemas of an OpenAPI document into words."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from memplane.cli.reference.markdown import bounds, choices, code, described, link, table

Schema = Mapping[str, Any]
_TYPE_NAMES = {"string": "text", "array": "list"}
_PLAIN_TYPES = ("text", "integer", "number", "boolean", "object", "list", "list of text", "any")


class Field(NamedTuple):
    name: str
    type: str
    default: str
    meaning: str

    @property
    def cells(self) -> list[str]:
        return [f"`{self.name}`", self.type, self.default, self.meaning]


class Schemas:
    """It remembers the objects that it has linked to, and `objects` then describes them."""

    def __init__(self, components: Mapping[str, Schema]) -> None:
        self._components = components
        self._linked: list[str] = []

    def type(self, schema: Schema) -> str:
        alternatives = _alternatives(schema)
        if all(_values(each) for each in alternatives):
            return choices(dict.fromkeys(value for each in alternatives for value in _values(each)))
        return " or ".join(dict.fromkeys(self._one_type(each) for each in alternatives))

    def field(self, name: str, schema: Schema, is_required: bool) -> Field:
        default = schema.get("default")
        shown = "" if default in (None, "", [], {}) else code([json.dumps(default).strip('"')])
        texts = [each["description"] for each in [schema, *_alternatives(schema)] if each.get("description")]
        meaning = described(texts[0], name) if texts else ""
        return Field(name, self.type(schema), "required" if is_required else shown, meaning)

    def fields(self, schema: Schema) -> list[Field]:
        """Of an object, or of a reference to one."""
        schema = next(iter(_alternatives(schema)))
        if "$ref" in schema:
            schema = self._components[_name(schema)]
        required = schema.get("required", ())
        return [self.field(name, each, name in required) for name, each in schema.get("properties", {}).items()]

    def objects(self) -> Iterator[str]:
        """A field with a plain type and no description is only named."""
        found = {}
        for name in self._linked:  # It grows, as their fields link to others.
            found[name] = self.fields(self._components[name])
        for name, fields in sorted(found.items()):
            yield f"### `{name}`"
            if self._components[name].get("description"):
                yield described(self._components[name]["description"], name)
            explained = [each for each in fields if each.meaning or each.type not in _PLAIN_TYPES]
            plain = [each.name for each in fields if each not in explained]
            if plain:
                yield f"It has {code(plain)}{', and these:' if explained else '.'}"
            if explained:
                yield table(["Field", "Type", "", "Meaning"], (each._replace(default="").cells for each in explained))

    def _one_type(self, schema: Schema) -> str:
        if "$ref" in schema:
            return self._reference(_name(schema))
        if _values(schema):
            return choices(_values(schema))
        if schema.get("items"):
            return f"list of {self.type(schema['items'])}"
        kind = schema.get("type", "any")
        limits = bounds(schema.get("minimum"), schema.get("maximum"))
        return ", ".join(filter(None, [_TYPE_NAMES.get(kind, kind), limits]))

    def _reference(self, name: str) -> str:
        properties = self._components[name].get("properties", {})
        if not properties:
            return self.type(self._components[name])
        if properties.keys() == {"data", "has_more"}:
            return f"a page of {self.type(properties['data']['items'])}"
        if name not in self._linked:
            self._linked.append(name)
        return link(f"`{name}`")


def is_named(schema: Schema) -> bool:
    return any("$ref" in each for each in _alternatives(schema))


def _alternatives(schema: Schema) -> list[Schema]:
    """All but null."""
    return [each for each in schema.get("anyOf") or schema.get("oneOf") or [schema] if each.get("type") != "null"]


def _values(schema: Schema) -> list[object]:
    """Empty unless the schema lists all that it allows."""
    return [schema["const"]] if "const" in schema else schema.get("enum", [])


def _name(reference: Schema) -> str:
    return reference["$ref"].rpartition("/")[2]
