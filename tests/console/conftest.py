"""One cluster and one browser for all the tests of this folder. Each test has tenants of its own."""

import itertools

import pytest
from browser import chromium, console
from console_cluster import ConsoleCluster
from live_cluster import client_of_every_ingress
from shop import PERMIT_ALL, RULES, SERVER

from memplane.cluster.client import Call, Client

ROLES = {"ops": ["use", "approve", "curate", "admin"], "app": ["use"]}
NUM_TENANTS = 40
NUMBERS = itertools.count()


class Tenant:
    """`app` submits workflows, and `ops` has every role."""

    def __init__(self, cluster):
        self.name = f"tenant{next(NUMBERS)}"
        self.key = f"{self.name}-ops"
        self.app_key = f"{self.name}-app"
        self.ops = Client(cluster.url, self.key)
        self.app = Client(cluster.url, self.app_key)
        self.http = client_of_every_ingress(cluster.url, self.key)

    def close(self):
        for client in (self.ops, self.app, self.http):
            client.close()

    def complete(self, prompt, **fields):
        """The request's id."""
        body = {"model": "tiny", "prompt": prompt, "max_tokens": 2} | fields
        return self.http.post("/v1/completions", json=body).headers["x-request-id"]

    def run(self, tool, arguments, template="order", task="", customer="ann", subject=None):
        """A workflow of one call, once it has ended or waits."""
        calls = [Call(tool=f"shop.{tool}", arguments=arguments)]
        fields = {"parameters": {"customer": customer}, "subject": subject, "actions": calls}
        workflow = self.app.workflows.submit(template, task, **fields)
        return self.app.workflows.wait(workflow.id, subject=subject)


@pytest.fixture(scope="package")
def cluster(tmp_path_factory, cpu_context, tiny_model):
    folder = tmp_path_factory.mktemp("console")
    (folder / "policy.cedar").write_text(PERMIT_ALL)
    args = {"dtype": "float32", "max_model_len": 2048, "kv_cache_memory_bytes": 64 << 20}
    note = {"tool": "shop.note", "arguments": {"text": {}}, "approval": True}
    refund = {"tool": "shop.refund", "arguments": {"order_id": {}, "amount": {}}, "approval": True}
    parameters = {"customer": {"type": "string"}}
    tenants = [f"tenant{number}" for number in range(NUM_TENANTS)]
    config = {
        "models": [{"name": str(tiny_model), "alias": "tiny", "engine_args": args}],
        "pool": {"dram": "64MiB"},
        "tenants": {
            tenant: {"keys": [{"name": key, "secret": f"{tenant}-{key}", "roles": ROLES[key]} for key in ROLES]}
            for tenant in tenants
        },
        "tools": {"shop": {"command": ["python", SERVER], "read_only": ["list_orders", "about"]}},
        "policy": "policy.cedar",
        "templates": {
            "order": {"parameters": parameters, "allow": [*RULES, note]},
            "repay": {"parameters": parameters, "allow": [refund]},
            "hurried": {"parameters": parameters, "allow": [note | {"approval": {"timeout_s": 1}}]},
        },
    }
    with cpu_context(), ConsoleCluster(folder, config) as cluster:
        yield cluster


@pytest.fixture(scope="package")
def browser():
    with chromium() as driver:
        yield driver


@pytest.fixture
def tenant(cluster):
    tenant = Tenant(cluster)
    yield tenant
    tenant.close()


@pytest.fixture
def other_tenant(cluster):
    tenant = Tenant(cluster)
    yield tenant
    tenant.close()


@pytest.fixture
def signed_out(browser, cluster):
    with console(browser, cluster.url) as page:
        yield page


@pytest.fixture
def page(signed_out, tenant):
    signed_out.sign_in(tenant.key)
    return signed_out
