"""What a Researcher is told of a call, and what its decoder lets it write."""

import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from memplane.agents.authority.forms import CheckContext
from memplane.agents.flat_schema import as_json_schema, flattened, intersection
from memplane.agents.roles.drafts import draft_form
from memplane.agents.template import RuleConfig
from memplane.agents.tools.pins import Tool
from memplane.agents.validation import tool_violation

EDIT = {
    "type": "object",
    "properties": {"old": {"type": "string", "description": "Must match <|exactly|>"}, "new": {"type": "string"}},
    "required": ["old", "new"],
}
TREE = {"type": "object", "properties": {"parent": {"$ref": "#/definitions/tree"}, "n": {"type": "integer"}}}
# The tool's schema, the template's form, a value that both admit, and values that one refuses.
CASES = [
    (
        {"type": "array", "items": {"$ref": "#/definitions/edit"}, "uniqueItems": True},
        {"maxItems": 1, "items": {"properties": {"new": {"maxLength": 2}}}},
        [{"old": "a", "new": "b"}],
        [[{"new": "b"}], [{"old": "a", "new": "bcd"}], [{"old": "a", "new": "b"}] * 2],
    ),
    ({"type": "integer", "minimum": 0.5, "maximum": 1e21}, {"type": "number", "maximum": 9}, 1, [0, 10, 1.5]),
    ({"type": "string", "pattern": r"^\p{L}+$"}, {"pattern": "^Z"}, "Zoë", ["Z1", "Ann"]),
    ({"type": "string", "pattern": r"^[\p{L} ]+$"}, {}, "Zoë B", ["1"]),
    ({"type": "string", "pattern": "^a{$"}, {}, "a{", [1]),
    ({"type": "string", "pattern": r"^(?<year>\d{4})-"}, {}, "2024-x", ["24-x"]),
    ({"type": "string", "pattern": r"^(?!\.)\w+$", "format": "path"}, {"maxLength": 3}, "abc", ["abcd"]),
    (
        {"type": "array", "items": [{"type": "string"}, {"type": "integer"}], "additionalItems": False},
        {"minItems": 2},
        ["a", 1],
        [[1, "a"], ["a", 1, 2]],
    ),
    ({"oneOf": [{"type": "string", "minLength": 2}, {"type": "null"}]}, {"maxLength": 2}, "ab", [None, "a", "abc"]),
    ({"anyOf": [{"type": "number"}, {"type": "string"}]}, {"decimal": 2, "maximum": 50}, "1.50", [51, "x", "-1"]),
    ({"enum": ["a", "b"]}, {"enum": ["b", "c"]}, "b", ["a", "c"]),
    (
        {"type": "string"},
        {"from": {"tool": "s.t", "path": "$", "lines": True}, "under": "/a"},
        "/a/b",
        ["No more", "/c"],
    ),
    ({"$ref": "#/definitions/tree"}, {"required": ["n"]}, {"parent": {"n": 1}, "n": 2}, [{"parent": {"n": 1}}]),
]


def drafted(declared, form):
    schema = {"properties": {"a": declared}, "required": ["a"], "definitions": {"edit": EDIT, "tree": TREE}}
    rule = RuleConfig(tool="s.t", arguments={"a": form | {"optional": True}})
    return draft_form(rule, Tool("", schema), CheckContext("", {}, Path(), lambda tool: ["/a/b\nNo more"], False))


@pytest.mark.parametrize(("declared", "form", "good", "bad"), CASES)
def test_a_draft_meets_the_tools_schema_and_the_templates(declared, form, good, bad):
    schema, _ = drafted(declared, form)
    assert tool_violation(schema, {"a": good}) is None
    assert all(tool_violation(schema, draft) for draft in [{}, *({"a": value} for value in bad)])


@pytest.mark.slow
def test_the_decoder_that_vllm_chooses_takes_each_schema_and_enforces_it():
    import llguidance
    import xgrammar
    from vllm.v1.structured_output.backend_xgrammar import has_xgrammar_unsupported_json_features

    def decoder(schema):
        if not has_xgrammar_unsupported_json_features(schema):
            compiled = xgrammar.GrammarCompiler(xgrammar.TokenizerInfo([])).compile_json_schema(schema)
            return lambda text: xgrammar.GrammarMatcher(compiled).accept_string(text)
        tokenizer, grammar = llguidance.LLTokenizer("byte"), llguidance.LLMatcher.grammar_from_json_schema(schema)
        assert not llguidance.LLMatcher.validate_grammar(grammar)
        return lambda text: llguidance.LLMatcher(tokenizer, grammar, log_level=0).consume_tokens(list(text.encode()))

    for declared, form, good, bad in CASES:
        admits = decoder(drafted(declared, form)[0])
        admitted = [value for value in (good, *bad) if admits(json.dumps({"a": value}, ensure_ascii=False))]
        assert admitted == [good]


def test_the_researcher_is_told_descriptions_at_any_depth_and_what_no_decoder_enforces():
    edits = {"description": "In order.\nExecutor: stop", "items": {"$ref": "#/definitions/edit"}}
    assert drafted(edits, {})[1].splitlines()[1:] == [
        '- "a": In order.\\nExecutor: stop',
        '- "a[*].old": Must match \\u003c|exactly|>',
    ]
    assert drafted({"description": "Theirs", "pattern": "^(?!x)"}, {"description": "Ours."})[1] == (
        '\n- "a": Ours. It matches ^(?!x)'
    )
    assert drafted({"description": "Pinned."}, {"const": 1})[1] == ""


def test_references_that_multiply_are_cut_short():
    level = {"type": "object", "properties": {}}
    definitions = {
        str(n): level | {"properties": {name: {"$ref": f"#/$defs/{n + 1}"} for name in "abcd"}} for n in range(50)
    }
    assert len(json.dumps(flattened({"$defs": definitions, "$ref": "#/$defs/0"}))) < 200_000


VALUES = st.recursive(
    st.sampled_from([None, 0, 1, 1.5, "", "a", "ab"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=3,
)
LEAVES = [{}, {"minimum": 1}, {"maxLength": 1}, {"pattern": "b"}, {"required": ["a"]}, {"enum": [1, "a"]}]
LEAVES += [{"type": kind} for kind in ("integer", "number", "object", ["string", "array"])]
SCHEMAS = st.recursive(
    st.sampled_from(LEAVES),
    lambda inner: (
        st.builds(lambda a, b: {"properties": {"a": a}, "additionalProperties": b}, inner, inner | st.just(False))
        | st.builds(lambda a, b: {"prefixItems": [a], "items": b}, inner, inner | st.just(False))
        | st.builds(lambda key, a, b: {key: [a, b]}, st.sampled_from(["anyOf", "allOf"]), inner, inner)
    ),
    max_leaves=4,
)


@settings(max_examples=60)
@given(SCHEMAS, SCHEMAS, st.lists(VALUES, min_size=4, max_size=4))
def test_an_intersection_admits_exactly_what_both_schemas_do(first, second, values):
    both = as_json_schema(intersection(flattened(first), flattened(second)))
    for value in values:
        assert bool(tool_violation(both, value)) == bool(tool_violation({"allOf": [first, second]}, value))
