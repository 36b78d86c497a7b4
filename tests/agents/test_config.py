import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from memplane.agents.authority.forms import CheckContext, guidance
from memplane.agents.authority.scope import Denial, Scope, fill_parameters
from memplane.agents.config import WorkflowsConfig
from memplane.agents.template import TemplateConfig
from memplane.agents.workflow import Call, Owner

OAUTH = {"issuer": "https://login.example", "client_id": 7, "client_secret": "hunter2"}


def with_server(**server):
    return {"tools": {"shop": {"url": "https://shop.example/mcp"} | server}}


def with_rule(**rule):
    return {"tools": {"shop": {"command": ["x"]}}, "templates": {"t": {"allow": [{"tool": "shop.refund"} | rule]}}}


@pytest.mark.parametrize(
    ("document", "message"),
    [
        (with_rule(tool="shpo.refund"), "no known server"),
        (with_rule(tool="shop"), "SERVER.TOOL"),
        (with_rule(arguments={"a": {"parameter": "who"}}), "unknown parameter 'who'"),
        (with_rule(arguments={"a": {"parameter": "who", "const": 3}}), "cannot be combined"),
        (with_rule(arguments={"a": {"type": "text"}}), "Not a valid JSON Schema"),
        (with_rule(arguments={"a": {"pattern": "("}}), "not a regular expression"),
        (with_rule(arguments={"a": {"items": {"maxLenght": 3}}}), "Did you mean 'maxLength'"),
        (with_rule(arguments={"a": {"items": {"parameter": "who"}}}), "unknown parameter 'who'"),
        (with_rule(arguments={"a": {"$ref": "#"}}), "not a supported"),
        (with_rule(arguments={"a": {"format": "iban"}}), "cannot be checked"),
        (with_rule(arguments={"a": {"decimal": 2, "minimum": "0,01"}}), "plain numbers"),
        (with_rule(arguments={"a": {"items": {"decimal": 2}}}), "whole argument"),
        (with_rule(arguments={"a": {"hosts": ["*.example.com"]}}), "exact hosts"),
        (with_rule(arguments={"a": {"link": False}}), "Did you mean 'links'"),
        (with_rule(arguments={"a": {"origin": "untrusted"}}), "only `trusted`"),
        (with_rule(arguments={"a": {"from": {"tool": "shop.list", "path": "$.id"}}}), "does not allow"),
        (with_rule(arguments={"a": {"from": {"tool": "shop.refund", "path": "$..id"}}}), "Use only .name"),
        (with_rule(arguments={"a": {"patternProperties": {"(?!a)": {}}}}), "no lookaround"),
        (with_rule(arguments={"a": {"maximum": float("nan")}}), "JSON lacks"),
        (with_rule(approval=None), "It is empty"),
        (with_rule(max_calls=None), "It is empty"),
        (with_rule(approval={"above_total": {"amuont": 5}}), "no argument 'amuont'"),
        (with_rule(arguments={"a": {}}, totals={"a": {"max": 5}}), "Give it `decimal`"),
        (with_rule(arguments={"a": {"decimal": 2}}, totals={"a": {"max": 5, "per": ["b"]}}), "no argument 'b'"),
        (
            with_rule(arguments={"a": {"decimal": 2, "optional": True}}, totals={"a": {"max": 5}}),
            "cannot be `optional`",
        ),
        ({"database": "mysql://here"}, "postgresql://"),
        ({"templates": {"t": {"capsules": ["a b"]}}}, "capsules"),
        ({"templates": {"t": {"allow": [{"tool": "a.b"}] * 2}}}, "more than one rule"),
        ({"tools": {"shop": {}}}, "`command` or `url`"),
        (with_server(oauth=OAUTH | {"client_secret": " "}), "It is empty"),
        (with_server(oauth=OAUTH | {"client_secret": "$CLIENT_SECRET"}), "not filled in"),
        (with_server(oauth=OAUTH | {"issuer": "http://login.example"}), "in the clear"),
        (with_server(oauth=OAUTH, headers={"AUTHORIZATION": "x"}), "Remove one"),
        ({"tools": {"shop": {"command": ["x"], "oauth": OAUTH}}}, "only for a server at a `url`"),
        ({"approval_webhook": {"url": "https://hook.example", "secret": "hunter2"}}, "openssl rand"),
        ({"approval_webhook": {"url": "hook.example/hunter2", "secret": "whsec_" + "A" * 32}}, "not a URL"),
        ({"policy": "missing.cedar"}, "cannot be read"),
    ],
)
def test_what_would_not_be_enforced_is_refused_with_its_cause(document, message):
    with pytest.raises(ValueError, match=message) as refusal:
        WorkflowsConfig.model_validate(document)
    assert "hunter2" not in str(refusal.value)


def test_a_policy_is_found_beside_the_configuration_and_read_as_windows_saves_it(tmp_path):
    def load(content):
        (tmp_path / "p.cedar").write_bytes(content)
        return WorkflowsConfig.model_validate({"policy": "p.cedar"}, context={"folder": tmp_path}).policy_text

    clean = "// all\npermit(principal, action, resource);\n"
    assert load(clean.replace("\n", "\r\n").encode("utf-8-sig")) == clean
    with pytest.raises(ValueError, match="Save it as UTF-8"):
        load(clean.encode("utf-16"))
    with pytest.raises(ValueError, match="not valid Cedar"):
        load(b"permit(")


@pytest.mark.parametrize(
    ("path", "results", "values"),
    [
        ("$.ids[*]", ['{"ids": [7]}', "{"], [7]),
        ("$[*]", ["No customer matches:\nbob-9"], []),
        ("$[*]", ['\ufeff\n["a\\nb"]'], ["a\nb"]),
        ("$", ["/a\n/b"], ["/a\n/b"]),
        ("$[*].id", ['Note:\n{"id": 7}'], []),
    ],
)
def test_a_value_is_found_in_json_that_a_tool_sends_as_text(path, results, values):
    facts = CheckContext("", {}, Path(), lambda tool: results, True)
    assert guidance({"from": {"tool": "s.t", "path": path}}, facts) == {"enum": values}


def test_a_line_is_a_value_where_the_template_says_so():
    facts = CheckContext("", {}, Path(), lambda tool: ["\ufeff/a\r\n\r\n/b c \n[d]\u2028e\n"], True)
    form = {"from": {"tool": "s.t", "path": "$", "lines": True}}
    assert guidance(form, facts) == {"enum": ["/a", "/b c ", "[d]\u2028e"]}


def grant(scope, **arguments):
    try:
        return scope.grant(
            Owner("acme", "wf"), Call(tool="s.t", arguments=arguments), CheckContext("", {}, Path(), list, True)
        )
    except Denial:
        return None


def test_a_total_is_one_total_however_its_group_is_spelt_and_is_never_lowered():
    arguments = {"id": {}, "n": {"type": "integer"}, "memo": {"optional": True}}
    rule = {"tool": "s.t", "arguments": arguments, "totals": {"n": {"max": 9, "per": ["id"]}}}
    scope = Scope(TemplateConfig(allow=[rule]), {})
    assert len({grant(scope, id=spelling, n=1).charges for spelling in (7, 7.0, "7")}) == 1
    assert grant(scope, id=7, n=-1) is grant(scope, id=7, n=10**100) is None


@pytest.mark.parametrize(
    ("form", "value"),
    [
        ({"items": {"under": "out"}}, "elsewhere/x"),
        ({"pattern": "^a$"}, ["b"]),
        ({"anyOf": [{"maximum": 100}]}, "5000"),
        ({"not": {"pattern": "b"}}, ["b"]),
    ],
)
def test_a_value_of_another_type_does_not_slip_past_a_form(form, value):
    assert grant(Scope(TemplateConfig(allow=[{"tool": "s.t", "arguments": {"a": form}}]), {}), a=value) is None


def test_leaving_an_argument_out_does_not_avoid_its_approval():
    rule = {"tool": "s.t", "arguments": {"who": {"optional": True}}, "approval": {"unless": {"who": {"const": "me"}}}}
    scope = Scope(TemplateConfig(allow=[rule]), {})
    assert (grant(scope, who="me").why_approval, "left out" in grant(scope).why_approval) == (None, True)


JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 1) | st.text("a$", max_size=2),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["from", "type"]), inner, max_size=1),
    max_leaves=3,
)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(pinned=JSON, sent=JSON)
def test_a_pinned_argument_admits_the_parameters_value_and_no_other(pinned, sent):
    template = TemplateConfig(parameters={"p": {}}, allow=[{"tool": "s.t", "arguments": {"a": {"parameter": "p"}}}])
    scope = Scope(template, fill_parameters(template, {"p": pinned}))
    for value in (pinned, sent):
        admitted = grant(scope, a=value) is not None
        assert admitted == (repr(value) == repr(pinned))


def test_the_configuration_and_the_routes_load_nothing_heavy():
    code = """
import sys, memplane.agents.config
assert "ray" not in sys.modules and "sqlalchemy" not in sys.modules
import memplane.cluster.http.workflow_routes
print([name for name in ("mcp", "cedarpy", "torch", "vllm") if name in sys.modules])
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
