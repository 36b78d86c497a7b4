"""docs/reference says what the code says, and the code describes all that users can see."""

import re
from pathlib import Path

import pytest
import typer
import yaml
from pydantic import BaseModel

from memplane.cli.reference import commands, configuration, routes
from memplane.cli.reference.markdown import MissingDescription
from memplane.cli.reference.pages import PAGES, regenerated
from memplane.cluster.config.file import validate

ROOT = Path(__file__).parents[2]
REFERENCE = ROOT / "docs/reference"
PRODUCT = ("actors", "agents", "cli", "cluster", "engine", "kernels", "kvpool", "memory", "storage", "wire")


class HalfDescribed(BaseModel):
    port: int = 8000
    """The port to listen on."""
    host: str = "localhost"


@pytest.fixture(scope="module")
def source():
    return "\n".join(path.read_text() for folder in PRODUCT for path in (ROOT / folder).rglob("*.py"))


@pytest.mark.parametrize("name", PAGES)
def test_a_page_is_what_the_code_gives(name):
    assert (REFERENCE / name).read_text() == regenerated(REFERENCE / name), "Run `make reference`."


def test_the_configuration_page_does_not_depend_on_the_machine(monkeypatch, tmp_path):
    monkeypatch.setattr("memplane.engine.gpus.count_visible", lambda: 8)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    page = REFERENCE / "configuration.md"
    assert page.read_text() == regenerated(page)


def test_a_key_with_no_description_stops_the_generator(monkeypatch):
    monkeypatch.setattr(configuration, "Config", HalfDescribed)
    with pytest.raises(MissingDescription, match="The key host"):
        list(configuration.blocks())


def test_an_option_with_no_help_stops_the_generator(monkeypatch):
    app = typer.Typer(add_completion=False)

    @app.command()
    def up(port: int = 8000):
        """Serve."""

    monkeypatch.setattr(commands, "app", app)
    with pytest.raises(MissingDescription, match="--port"):
        list(commands.blocks())


@pytest.mark.parametrize("operation", [{"tags": ["Health"]}, {"description": "Says whether it runs."}])
def test_a_route_with_no_description_or_no_group_stops_the_generator(monkeypatch, operation):
    schema = {"tags": [{"name": "Health"}], "paths": {"/healthz": {"get": operation}}}
    monkeypatch.setattr(routes, "describe_api", lambda: schema)
    with pytest.raises(MissingDescription, match="GET /healthz"):
        list(routes.blocks())


def test_every_metric_that_the_source_declares_is_on_the_page(source):
    declared = re.findall(r'(?:Counter|Gauge|Histogram|StateMetric)\(\s*"(memplane_\w+?)(?:_total)?"', source)
    listed = re.findall(r"^\| `(memplane_\w+?)(?:_total)?`", (REFERENCE / "metrics.md").read_text(), re.MULTILINE)
    assert declared and sorted(declared) == sorted(listed)


def test_the_page_lists_our_own_variables(source):
    set_by_the_chart = {"MEMPLANE_SECRET_FOLDER"}
    table = (REFERENCE / "configuration.md").read_text().partition("## Environment variables")[2]
    assert set(re.findall(r"MEMPLANE_\w+", source)) - set_by_the_chart <= set(re.findall(r"`(\w+)`", table))


def test_the_example_configuration_is_valid(monkeypatch, tmp_path):
    monkeypatch.setenv("APP_KEY", "one")
    monkeypatch.setenv("OPS_KEY", "another")
    example = re.search(r"```yaml\n(.*?)```", (REFERENCE / "configuration.md").read_text(), re.DOTALL)[1]
    assert validate(yaml.safe_load(example), tmp_path).pool.disks[0].path == tmp_path / "kv"
