from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from memplane.cluster.config.file import load_config, validate
from memplane.cluster.config.schema import Config, ConfigError

CLEAN = """\
http: {port: 9000}
state_dir: here
models:
  - name: org/model
    alias: small
    replicas: {min: 1, max: 3}
pool:
  dram: 2GiB
  codec: exact
tenants:
  Acme:
    keys: [{name: app, secret: "${TEST_SECRET}", roles: [use]}]
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setenv("TEST_SECRET", "s: {3}")

    def load(content):
        (path := tmp_path / "memplane.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
        return load_config(path)

    return load


def test_paths_start_at_the_file_and_a_variable_stays_text(load, tmp_path):
    config = load(CLEAN)
    assert (config.state_dir, config.pool.dram, config.models[0].replicas.max) == (tmp_path / "here", 2 << 30, 3)
    assert config.tenants["Acme"].keys[0].secret.get_secret_value() == "s: {3}"


@pytest.mark.parametrize(
    ("text", "name"),
    [("${UNSET:-a:b$}", "a:b$"), ("${BLANK:-b}", "b"), ("${SET:-b}c${UNSET:-}", "ac"), ("$${SET}", "${SET}")],
)
def test_a_fallback_works_as_in_a_shell(load, monkeypatch, text, name):
    monkeypatch.setenv("SET", "a")
    monkeypatch.setenv("BLANK", "")
    assert load(f'state_dir: "{text}"').state_dir.name == name


def test_adapters_are_named_as_for_vllm_and_found_from_the_file(load, tmp_path):
    (model,) = load("models: [{name: a/b, engine_args: {lora-modules: [x=one, {name: y, path: /two}]}}]").models
    assert model.served_names == ["a/b", "x", "y"]
    assert [module["path"] for module in model.engine_args["lora_modules"]] == [str(tmp_path / "one"), "/two"]
    for modules, message in (("[x]", "NAME=FOLDER"), ("[a/b=one]", "Two models are called")):
        with pytest.raises(ConfigError, match=message):
            load(f"models: [{{name: a/b, engine_args: {{lora_modules: {modules}}}}}]")


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\n\n"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("pool", "Pool").replace("dram: 2GiB", "DRAM: 2 gib").replace("exact", "Exact"),
        CLEAN + "tools:\n",
    ],
)
def test_a_file_as_people_save_it_means_the_same(load, content):
    assert load(content) == load(CLEAN)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("models: [{name: a, replica: 2}]", r"`models\[0\].replica` is not a known key. The nearest is `replicas`"),
        ("models: [{name: a, replicas: {prefill: 1, decoder: 2}}]", "write only prefill and decode"),
        ("models: [{name: a, replicas: {prefill: 1, decode: 0}}]", r"replicas\.decode\.min"),
        ("pool: {}\npool: {}", "line 2 gives `pool` a second time"),
        ("pool:\n\tdram: 1GiB", "line 2.*indent with spaces"),
        ("pool: {dram: 1}", "with its unit"),
        ("pool: {disks: [{path: a, capacity: 8}]}", r"pool.disks\[0\].capacity.*with its unit"),
        ("pool: {disks: [{path: a, capacity: 1GiB}, {path: ./a/, capacity: 1GiB}]}", "the same path"),
        ("pool: {quotas: {acme: {dram: 1GiB}}}", "unknown tenant 'acme'"),
        ("state_dir: ~no-such-user/state", "home directory"),
        ("state_dir: ${NOT_SET_ANYWHERE}", "export NOT_SET_ANYWHERE"),
        *((f'state_dir: "{text}"', "begins neither") for text in ("${A-b}", "${A:?b}", "${A", "${}", "${A:-${B}}")),
        *((text, "is empty") for text in ("", "\ufeff\r\n# Only a comment.\n", "Tenants:\n")),
        *((CLEAN.replace("${TEST_SECRET}", text), "not filled in") for text in ("$KEY", "$(KEY)", "{{ key }}")),
        ("http: {host: 0.0.0.0}", "no keys are set"),
        ("models: [{name: a}, {name: b, alias: a}]", "Two models are called 'a'"),
        ("models: [{name: a, engine_args: {kv-transfer-config: {}}}]", "cannot be set"),
        ("{database: 'postgresql://h/d', workers: 16}", "need 100 connections"),
        ("- a", "must hold keys"),
        (b"state_dir: caf\xe9", "UTF-8"),
        ("a: " + "[" * 5000, "nests deeper"),
        ("a: &a [*a]", "nests deeper"),
        ("a0: &a0 []\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)), "fewer anchors"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_wrong_file_is_told_why(load, content, message):
    with pytest.raises(ConfigError, match=message):
        load(content)


GUARDED = """\
tools: {shop: {command: [x]}}
policy: shop.cedar
templates:
  refund:
    allow:
      - tool: shop.refund
        arguments: {order: {}, amount: {decimal: 2}}
        max_calls: 2
        approval: true
        totals: {amount: {max: 50, per: [order]}}
      - tool: shop.credit
        arguments: {amount: {decimal: 2}}
        approval:
          above_total: {amount: 9}
          unless: {amount: {decimal: 1}}
"""


@pytest.mark.parametrize(
    "guard",
    [
        "policy: shop.cedar",
        "max_calls: 2",
        "approval: true",
        "above_total: {amount: 9}",
        "unless: {amount: {decimal: 1}}",
        "per: [order]",
        "totals: {amount: {max: 50, per: [order]}}",
    ],
)
@pytest.mark.parametrize("case", [str.lower, str.upper])
def test_a_guard_left_empty_is_refused_and_not_lifted(load, tmp_path, guard, case):
    (tmp_path / "shop.cedar").write_text("permit(principal, action, resource);")
    assert load(GUARDED).templates["refund"].allow[0].max_calls == 2
    key = guard.partition(":")[0]
    with pytest.raises(ConfigError, match=f"{key}: It is empty"):
        load(GUARDED.replace(guard, f"{case(key)}: "))


NAMES = st.sampled_from([*Config.model_fields, "name", "alias", "replicas", "keys", "dram", "allow", "Pool", "x", 1])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text("ab/1 ", max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(NAMES, inner, max_size=3),
)


@given(st.dictionaries(NAMES, VALUES, max_size=3))
def test_any_document_is_a_configuration_or_one_line(tmp_path_factory, document):
    with suppress(ConfigError):
        assert validate(document, tmp_path_factory.getbasetemp()).models
        return
    with pytest.raises(ConfigError, match=r"\A[^\n]+\Z"):
        validate(document, tmp_path_factory.getbasetemp())


def test_each_role_takes_a_number_or_a_range(load):
    (model,) = load("models: [{name: a, replicas: {prefill: 2, decode: {min: 3, max: 4}}}]").models
    assert (model.replicas.min, model.min_replicas, model.max_replicas) == (3, 5, 6)
    assert model.model_validate(model.model_dump()) == model
