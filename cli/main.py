"""The `memplane` command. Each subcommand imports what it needs when it runs, so that `--help` is quick."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from memplane.cli.bench_commands import ModelOption, bench
from memplane.cli.memory_commands import memory
from memplane.cli.output import CommandError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
app.add_typer(bench, name="bench")
audit = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="The log of proposals, verdicts and effects.")
app.add_typer(audit, name="audit")
app.add_typer(memory, name="memory")
cache = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="The KV pool at MEMPLANE_URL.")
app.add_typer(cache, name="cache")
oda = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="On-demand attention.")
app.add_typer(oda, name="oda")
ConfigArgument = Annotated[Path | None, typer.Argument(help="A YAML file. Without one, every key has its default.")]


@app.callback()
def _about() -> None:
    """Serve LLM agents from vLLM replicas that share one KV pool."""


@app.command()
def demo(model: ModelOption = None) -> None:
    """Start a local cluster, run the example workflow, show KV reuse across replicas, and stop."""
    from memplane.cli.demo import run_demo

    run_demo(model)


@app.command(context_settings={"allow_interspersed_args": False})
def init(
    server: Annotated[list[str], typer.Argument(help="The command that starts an MCP server, or the URL of one.")],
    name: Annotated[str, typer.Option(help="Of the server, and of the template.")] = "tools",
    tool: Annotated[list[str] | None, typer.Option(help="A tool to allow. By default, all of them.")] = None,
    env: Annotated[list[str] | None, typer.Option(metavar="NAME", help="A variable that the command needs.")] = None,
    token_env: Annotated[
        str | None, typer.Option(metavar="NAME", help="The variable that holds a bearer token for the URL.")
    ] = None,
    issuer: Annotated[str | None, typer.Option(help="For OAuth: the authorization server's URL.")] = None,
    client_id: Annotated[str | None, typer.Option(help="For OAuth. Put its secret in OAUTH_CLIENT_SECRET.")] = None,
    scope: Annotated[list[str] | None, typer.Option(help="For OAuth: a scope to ask for.")] = None,
) -> None:
    """Read a server's tools, and write memplane.yaml and policy.cedar in this folder. Options come first."""
    from memplane.cli.init import server_section, write_starter

    write_starter(name, server_section(server, env or [], token_env, issuer, client_id, scope or []), tool or [])


@app.command()
def up(
    config: ConfigArgument = None,
    address: Annotated[str | None, typer.Option(help="Use this running Ray cluster, and start none.")] = None,
) -> None:
    """Serve until Ctrl-C or SIGTERM, then drain."""
    from memplane.cli.up import serve_until_stopped

    serve_until_stopped(config, address)


@app.command()
def pool(
    config: Annotated[Path | None, typer.Argument(help="A YAML file, of which the `pool` section is used.")] = None,
    dram: Annotated[str | None, typer.Option(metavar="SIZE", help="Shared memory for KV. 1GiB.")] = None,
    disk: Annotated[
        list[str] | None, typer.Option(metavar="FOLDER=SIZE", help="A disk under it. Give the fastest first.")
    ] = None,
    socket: Annotated[
        Path | None, typer.Option(help="Where it listens. By default, in a private temporary folder.")
    ] = None,
) -> None:
    """Run the KV pool alone, for stock `vllm serve`, until Ctrl-C or SIGTERM."""
    from memplane.cli.pool import run_pool

    run_pool(config, dram, disk or [], socket)


@app.command()
def run(
    template: str,
    task: str,
    parameter: Annotated[
        list[str] | None,
        typer.Option(
            "-p", "--parameter", metavar="NAME=VALUE", help="A parameter. NAME:=JSON gives one that is not text."
        ),
    ] = None,
) -> None:
    """Submit a workflow to MEMPLANE_URL and follow it."""
    from memplane.cli.workflow import run_template

    run_template(template, task, parameter or [])


@app.command()
def status() -> None:
    """Show the replicas and the pool at MEMPLANE_URL."""
    from memplane.cli.status import show_status

    show_status()


@app.command()
def doctor(
    config: ConfigArgument = None,
    repin: Annotated[bool, typer.Option("--repin", help="Accept the tools as their servers offer them now.")] = False,
) -> None:
    """Check this machine, the database, the tools and the policy, and say how to fix each finding."""
    from memplane.cli.doctor import check_configuration

    check_configuration(config, repin)


@cache.command("verify")
def verify_cache(
    samples: Annotated[int, typer.Option(min=1, max=64, help="How many of each model's recent prompts.")] = 8,
) -> None:
    """Compute prompts again, and name the blocks on any tier that are misplaced, lost or foreign."""
    from memplane.cli.cache import verify_cache

    verify_cache(samples)


@cache.command("off")
def pool_off() -> None:
    """Take the pool out of the path, without a restart. Replicas keep their own caches."""
    from memplane.cli.cache import switch_pool

    switch_pool(False)


@cache.command("on")
def pool_on() -> None:
    """Put the pool back."""
    from memplane.cli.cache import switch_pool

    switch_pool(True)


@audit.command()
def verify(
    file: Annotated[Path | None, typer.Argument(help="An export. Without one, the log at MEMPLANE_URL.")] = None,
    head: Annotated[str | None, typer.Option(help="A head that an earlier run printed. It must be in the log.")] = None,
) -> None:
    """Check that no entry was changed, removed or moved."""
    from memplane.cli.audit import verify_log

    verify_log(file, head)


@audit.command()
def export() -> None:
    """Print the tenant's log at MEMPLANE_URL, as JSON Lines."""
    from memplane.cli.audit import export_log

    export_log()


@oda.command("train")
def train_oda(
    model: Annotated[str, typer.Argument(help="A hub name or a folder.")],
    text: Annotated[list[Path], typer.Argument(help="Text, Markdown, PDF or JSON Lines files, or folders of them.")],
    out: Annotated[Path, typer.Option(help="The head's file.")] = Path("recall-head.safetensors"),
    window: Annotated[
        int | None, typer.Option(min=16, max=1 << 16, help="The tokens that a local step sees. 256; on a GPU, 2048.")
    ] = None,
    width: Annotated[int | None, typer.Option(min=8, max=4096, help="Of the head. 128; on a GPU, 1024.")] = None,
    tokens: Annotated[
        int | None, typer.Option(min=1, max=1 << 26, help="The most text to use. 131072; on a GPU, 4194304.")
    ] = None,
    share: Annotated[
        float | None, typer.Option(help="The share of full steps that the default threshold gives. 0.25.")
    ] = None,
) -> None:
    """Train a recall head for a frozen model. The same command resumes a run that was stopped."""
    from memplane.cli.oda import train_head

    train_head(model, text, out, share, window=window, width=width, tokens=tokens)


def main() -> None:
    try:
        app()
    except CommandError as error:
        sys.exit(f"memplane: {' '.join(str(error).split())}")
