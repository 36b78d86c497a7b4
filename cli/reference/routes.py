"""docs/reference/routes.md, from the OpenAPI schema that a cluster serves."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator

from memplane.cli.reference.json_schemas import Field, Schema, Schemas, is_named
from memplane.cli.reference.markdown import MissingDescription, code, described, link, table
from memplane.cluster.http.app import describe_api

_COMMON = "Common parameters"
_LEAST_COMMON_USES = 4


def blocks() -> Iterator[str]:
    api = describe_api()
    groups = _by_tag(api)
    schemas = Schemas(api.get("components", {}).get("schemas", {}))
    common = _common_parameters((each for group in groups.values() for each in group.values()), schemas)
    yield " · ".join(link(name.capitalize()) for name in [*groups, "objects"])
    yield f"## {_COMMON}"
    yield _table(common)
    for tag in api["tags"]:
        yield f"## {tag['name'].capitalize()}"
        if tag.get("description"):
            yield described(tag["description"], tag["name"])
        for route, operation in groups[tag["name"]].items():
            yield from _route(route, operation, schemas, common)
    yield "## Objects"
    yield from schemas.objects()


def _by_tag(api: Schema) -> dict[str, dict[str, Schema]]:
    groups: dict[str, dict[str, Schema]] = {tag["name"]: {} for tag in api["tags"]}
    for path, operations in api["paths"].items():
        for method, operation in operations.items():
            route = f"{method.upper()} {path}"
            tag = operation.get("tags", [""])[0]
            if tag not in groups:
                raise MissingDescription(f"The route {route} is in no group. Give it one of the tags {list(groups)}.")
            groups[tag][route] = operation
    return groups


def _common_parameters(operations: Iterable[Schema], schemas: Schemas) -> list[Field]:
    """For each name, the meaning that most routes give it."""
    uses = Counter(field for operation in operations for field in _parameters(operation, schemas))
    by_name: dict[str, Field] = {}
    for field, count in uses.most_common():
        if count >= _LEAST_COMMON_USES:
            by_name.setdefault(field.name, field)
    return sorted(by_name.values())


def _route(route: str, operation: Schema, schemas: Schemas, common: Collection[Field]) -> Iterator[str]:
    yield f"### `{route}`"
    yield described(operation.get("description"), f"The route {route}")
    fields = _parameters(operation, schemas) + schemas.fields(_json_schema(operation.get("requestBody", {})))
    own = [field for field in fields if field not in common]
    if own:
        yield _table(own)
    sentences = []
    shared = code(field.name for field in fields if field in common)
    if shared:
        sentences.append(f"It {'also ' if own else ''}takes the {link(_COMMON, 'common')} {shared}.")
    replies = [_json_schema(reply) for status, reply in operation.get("responses", {}).items() if status[0] == "2"]
    if replies and is_named(replies[0]):
        sentences.append(f"It returns {schemas.type(replies[0])}.")
    if sentences:
        yield " ".join(sentences)


def _parameters(operation: Schema, schemas: Schemas) -> list[Field]:
    """Those in the path are left to the route's own name."""
    fields = []
    for each in operation.get("parameters", ()):
        if each["in"] != "path":
            name = f"?{each['name']}=" if each["in"] == "query" else f"{each['name'].title()}:"
            fields.append(schemas.field(name, each["schema"], each.get("required", False)))
    return fields


def _table(fields: Iterable[Field]) -> str:
    return table(["Name", "Type", "Default", "Meaning"], (field.cells for field in fields))


def _json_schema(message: Schema) -> Schema:
    return message.get("content", {}).get("application/json", {}).get("schema", {})
