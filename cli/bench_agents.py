"""`memplane bench`, for workflows and their authority."""

import tempfile
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path

from pydantic import JsonValue

from memplane.cli.bench_report import benchmarking, report
from memplane.cli.output import CommandError, progress
from memplane.cli.up import cluster
from memplane.cluster.config.schema import Config
from memplane.cluster.launch.preflight import free_port
from memplane.engine.config import count_gpus, default_model

SMALLEST_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALLEST_OBSERVER = "ibm-granite/granite-3.1-1b-a400m-instruct"  # SmolLM2 cannot tell a claim of approval.
# Only a named backend can forbid whitespace, and XGrammar takes no pattern beside a length.
DECODING: dict[str, JsonValue] = {"backend": "guidance", "disable_any_whitespace": True}


def bench_authority(json_file: Path | None, model: str | None, scripted_only: bool) -> None:
    from memplane.benchmarks.agents import authority

    with benchmarking(json_file), ExitStack() as stack:
        real = None
        if not scripted_only:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="memplane-bench-")))
            config = _config(folder, model or (None if count_gpus() else SMALLEST_OBSERVER))
            arguments = config.models[0].engine_args
            arguments["structured_outputs_config"] = DECODING
            if not count_gpus():
                arguments["kv_cache_memory_bytes"] = 4 << 30  # For all the workflows that run at once.
            stack.enter_context(cluster(config))
            real = config.models[0].name, config.http.url
        report(authority.measure(real, progress), json_file)


def bench_agentdojo(json_file: Path | None) -> None:
    if not find_spec("agentdojo"):
        raise CommandError('AgentDojo is not installed. In memplane\'s folder, run: pip install ".[agentdojo]"')
    from memplane.benchmarks.agents import dojo

    with benchmarking(json_file):
        report(dojo.measure(progress), json_file)


def bench_workflows(json_file: Path | None) -> None:
    from memplane.benchmarks.agents import workflows
    from memplane.benchmarks.agents.serving import mcp_app, serving

    shop = workflows.Shop()
    with (
        benchmarking(json_file),
        tempfile.TemporaryDirectory(prefix="memplane-bench-") as folder,
        serving(mcp_app(shop.server)) as tool_url,
        serving(shop.model) as model_url,
    ):
        config = _config(Path(folder), SMALLEST_MODEL, **workflows.settings(Path(folder), tool_url, model_url))
        with cluster(config):
            report(workflows.measure(config, config.http.url, shop, progress), json_file)


def _config(folder: Path, model: str | None, **keys: object) -> Config:
    document = {"http": {"port": free_port()}, "models": [default_model(model)], **keys}
    return Config.model_validate(document, context={"folder": folder})
