"""What a Researcher is told of a call's arguments, and the schema that its draft is decoded under."""

from collections.abc import Iterator

from memplane.agents.authority.forms import CheckContext, guidance
from memplane.agents.flat_schema import NOTHING, PATTERNS, intersection
from memplane.agents.roles.decoding import decodable, whole_match
from memplane.agents.roles.transcript import escaped, quoted
from memplane.agents.schemas import Schema
from memplane.agents.template import RuleConfig
from memplane.agents.tools.pins import Tool
from memplane.agents.workflow import shortened

LISTED_DESCRIPTION_CHARS = 300
DESCRIPTION_CHARS = 1000
MAX_NOTES_CHARS = 4000


def draft_form(rule: RuleConfig, tool: Tool, facts: CheckContext) -> tuple[Schema, str]:
    """The schema, which meets both the rule's and the tool's, and the words that go with it."""
    fields = {
        name: intersection(guidance(form, facts), tool.arguments.get(name, {})) for name, form in rule.arguments.items()
    }
    required = [name for name, form in rule.arguments.items() if not form.get("optional") or name in tool.required]
    schema = decodable({"type": "object", "properties": fields, "required": required, "additionalProperties": NOTHING})
    words = ""
    for name, root in rule.mentions("under"):
        words += f" {quoted(name)} is an absolute path under {quoted(str(facts.folder / root))}."
    for name, hosts in rule.mentions("hosts"):
        words += f" {quoted(name)} is a URL on one of {quoted(hosts)}."
    if len(description := tool.description.strip()) > LISTED_DESCRIPTION_CHARS:
        words += f"\nThe tool: {escaped(shortened(description, DESCRIPTION_CHARS))}"
    notes = dict.fromkeys(note for name, field in fields.items() for note in _notes(name, field))
    return schema, words + shortened("".join(notes), MAX_NOTES_CHARS)


def _notes(path: str, schema: Schema) -> Iterator[str]:
    """A line for each value that has a description, or a pattern that no decoder enforces."""
    if "const" in schema or schema == NOTHING:
        return
    said = [shortened(schema["description"].strip(), DESCRIPTION_CHARS)] if schema.get("description") else []
    said += [f"It matches {pattern}" for pattern in schema.get(PATTERNS, ()) if not whole_match(pattern)]
    if said:
        yield f"\n- {quoted(path)}: {escaped(' '.join(said))}"
    for name, field in schema.get("properties", {}).items():
        yield from _notes(f"{path}.{name}", field)
    for place, item in enumerate(schema.get("prefixItems", ())):
        yield from _notes(f"{path}[{place}]", item)
    if "items" in schema:
        yield from _notes(f"{path}[*]", schema["items"])
    for branch in schema.get("anyOf", ()):
        yield from _notes(path, branch)
