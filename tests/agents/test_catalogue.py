from memplane.agents.catalogue import templates_for
from memplane.agents.config import WorkflowsConfig

POLICY = """
permit (principal, action in [Action::"s.read", Action::"s.pay"], resource == Template::"open")
    when { context.arguments.n < 5 };
permit (principal, action, resource == Template::"theirs") when { principal == Tenant::"globex" };
forbid (principal == Tenant::"acme", action == Action::"s.pay", resource);
"""


def test_a_tenant_is_shown_what_the_policy_may_permit_it(tmp_path):
    (tmp_path / "policy.cedar").write_text(POLICY)
    rules = {"allow": [{"tool": "s.read"}, {"tool": "s.pay"}]}
    templates = {"open": rules, "theirs": rules, "nobodys": rules, "talk": {}}
    document = {"tools": {"s": {"command": ["x"]}}, "policy": "policy.cedar", "templates": templates}
    config = WorkflowsConfig.model_validate(document, context={"folder": tmp_path})

    def shown(tenant):
        return {each.name: [tool.name for tool in each.tools] for each in templates_for(config, tenant).data}

    assert shown("acme") == {"open": ["s.read"], "talk": []}
    assert shown('a "b" é\'\n') == {"open": ["s.read", "s.pay"], "talk": []}
    assert shown("globex") == {"open": ["s.read", "s.pay"], "theirs": ["s.read", "s.pay"], "talk": []}
