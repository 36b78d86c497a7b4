"""The `memplane` command. Each subcommand imports what it needs when it runs, so that `--help` is quick."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from memplane.cli.bench_commands import ModelOption, bench
from memplane.cli.memory_commands import memory
from memplane.cli.options import SERVER_HELP, command_group
from memplane.cli.output import CommandError
from memplane.cli.request_commands import requests
from memplane.cli.workflow_commands import workflows

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
audit = command_group(f"Check and export the log of tool calls and their verdicts.\n\n{SERVER_HELP}")
cache = command_group(f"Check the KV pool, or switch it off and on.\n\nIt needs the role `admin`. {SERVER_HELP}")
oda = command_group("Prepare a model for on-demand attention.")
app.add_typer(workflows, name="workflows")
app.add_typer(requests, name="requests")
app.add_typer(memory, name="memory")
app.add_typer(cache, name="cache")
app.add_typer(audit, name="audit")
app.add_typer(oda, name="oda")
app.add_typer(bench, name="bench")
ConfigArgument = Annotated[
    Path | None, typer.Argument(help="The configuration, a YAML file. Without one, every key has its default.")
]


def _print_version(is_wanted: bool) -> None:
    if is_wanted:
        from importlib.metadata import version

        print(f"memplane {version('memplane')}")
        raise typer.Exit


@app.callback()
def _about(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    """Serve LLM agents from vLLM replicas that share one KV pool.

    The commands chat, run, status, workflows, requests, memory, cache and audit call a running server. They read its
    address from MEMPLANE_URL (by default http://127.0.0.1:8000), and your API key from MEMPLANE_API_KEY.

    A command that fails exits with 1, and prints one line with the cause and the fix. A wrong option exits with 2.
    """


@app.command()
def demo(model: ModelOption = None) -> None:
    """See what memplane does, in a short run that stops by itself.

    It starts two replicas on a free port. It shows one reusing what the other computed, a corrected memory changing an
    answer, and tool calls that are refused. Its files lie in a temporary folder, which it removes.
    """
    from memplane.cli.demo import run_demo

    run_demo(model)


@app.command()
def up(
    config: ConfigArgument = None,
    address: Annotated[
        str | None,
        typer.Option(
            metavar="RAY",
            help="Use the running Ray cluster at this address, and leave it running. By default, start one.",
        ),
    ] = None,
) -> None:
    """Start the server, and serve until Ctrl-C or SIGTERM.

    Open streams then get 120 s to finish, and the pool's memory is written to its disks, if it has any. A second signal
    stops it at once.
    """
    from memplane.cli.up import serve_until_stopped

    serve_until_stopped(config, address)


@app.command()
def chat(
    session: Annotated[
        str | None, typer.Option(metavar="ID", help="Go on with this session. By default, start a new one.")
    ] = None,
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="The model of a new session. By default, the server's first.")
    ] = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="The system message of a new session.")] = None,
    subject: Annotated[
        str | None, typer.Option(metavar="NAME", help="The end user whose session it is. Give it again with --session.")
    ] = None,
    recall: Annotated[
        int | None,
        typer.Option(min=1, max=100, help="Put up to this many notes from memory before each turn. By default, none."),
    ] = None,
    max_tokens: Annotated[
        int | None, typer.Option(min=1, help="The longest reply. By default, what the model's context has room for.")
    ] = None,
    temperature: Annotated[
        float | None,
        typer.Option(min=0, help="0 always takes the likeliest token. By default, the model's own setting."),
    ] = None,
) -> None:
    """Talk to a model, in a session that the server keeps.

    Each line that you type or pipe in is one turn, and blank lines are passed over. After each reply it shows how much
    of the prompt was reused, and from where. Replies go to standard output, and all else to standard error.

    In a terminal, Ctrl-C stops a reply and Ctrl-D ends the chat. From a pipe, the first turn that fails ends it. The
    session keeps no turn that failed or was stopped.
    """
    from memplane.cli.chat import TurnOptions, chat

    chat(session, model, system, TurnOptions(subject, max_tokens, temperature, recall))


@app.command()
def run(
    template: Annotated[str, typer.Argument(help="A name under `templates` in the server's configuration.")],
    task: Annotated[
        str, typer.Argument(show_default=False, help="What the agents are to do, in words. With --call, leave it out.")
    ] = "",
    parameter: Annotated[
        list[str] | None,
        typer.Option(
            "-p",
            "--parameter",
            metavar="NAME=VALUE",
            help="One of the template's parameters. NAME:=JSON gives a value that is not text. Repeat it for more.",
        ),
    ] = None,
    call: Annotated[
        list[str] | None,
        typer.Option(
            metavar="TOOL=JSON",
            help="Make this tool call, with these arguments, and run no agent. It is checked as an agent's would be. "
            "Repeat it for more.",
        ),
    ] = None,
    subject: Annotated[str | None, typer.Option(metavar="NAME", help="The end user whom it concerns.")] = None,
    detach: Annotated[bool, typer.Option("--detach", help="Print only the workflow's id, and do not wait.")] = False,
) -> None:
    """Start a workflow, and print its steps until it ends.

    When a call waits for approval, it prints the command that approves it. Ctrl-C cancels the workflow.

    It exits with 1 if the workflow fails or is cancelled. A denied call need not fail a workflow, so the last line
    counts the calls that did not run.
    """
    from memplane.cli.run import run_template

    run_template(template, task, parameter or [], call or [], subject, detach=detach)


@app.command()
def status() -> None:
    """Show the running replicas, and what the KV pool holds.

    It needs the role `admin`.
    """
    from memplane.cli.status import show_status

    show_status()


@app.command()
def doctor(
    config: ConfigArgument = None,
    repin: Annotated[
        bool, typer.Option("--repin", help="Accept tools that have changed, as their servers offer them now.")
    ] = False,
) -> None:
    """Check this machine, the database, the tools and the policy.

    Each finding is a NOTE, a PROBLEM or an ERROR. The last two give their fix, and make it exit with 1. It may run
    beside a cluster that is up.
    """
    from memplane.cli.doctor import check_configuration

    check_configuration(config, repin)


@app.command(context_settings={"allow_interspersed_args": False})
def init(
    server: Annotated[list[str], typer.Argument(help="The command that starts an MCP server, or the URL of one.")],
    name: Annotated[str, typer.Option(help="What to call the server and the template.")] = "tools",
    tool: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="Allow only this tool. Repeat it for more. By default, all; a server with over 40 tools needs it.",
        ),
    ] = None,
    env: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Pass this environment variable to the command. Repeat it for more."),
    ] = None,
    token_env: Annotated[
        str | None, typer.Option(metavar="NAME", help="Send this variable's value to the URL, as a bearer token.")
    ] = None,
    issuer: Annotated[
        str | None, typer.Option(metavar="URL", help="For OAuth: the authorization server. Give --client-id too.")
    ] = None,
    client_id: Annotated[
        str | None,
        typer.Option(metavar="ID", help="For OAuth: the client's id. Put its secret in OAUTH_CLIENT_SECRET."),
    ] = None,
    scope: Annotated[list[str] | None, typer.Option(help="For OAuth: a scope to ask for. Repeat it for more.")] = None,
) -> None:
    """Write a first configuration and policy for an MCP server.

    It starts or calls the server, reads its tools, and writes memplane.yaml and policy.cedar in this folder. It stops
    if either exists. The file names the variables that you give, and does not hold their values.

    Put the options before SERVER. All that follows it belongs to the server's own command.
    """
    from memplane.cli.init import server_section, write_starter

    write_starter(name, server_section(server, env or [], token_env, issuer, client_id, scope or []), tool or [])


@app.command()
def pool(
    config: Annotated[
        Path | None,
        typer.Argument(
            help="A configuration, in place of --dram and --disk. It must be valid, but only `pool` is used."
        ),
    ] = None,
    dram: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="Memory for KV, all taken from /dev/shm at the start. By default, 1GiB."),
    ] = None,
    disk: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FOLDER=SIZE",
            help="A disk for what memory cannot hold, as in /mnt/kv=500GiB. Repeat it for more, the fastest first.",
        ),
    ] = None,
    socket: Annotated[
        Path | None,
        typer.Option(
            help="Where it listens. Its folder must be yours, and nobody else may write to it. An empty PATH.lock "
            "stays beside it. By default, memplane-UID/pool.sock in the temporary folder."
        ),
    ] = None,
) -> None:
    """Run the KV pool alone, for your own `vllm serve`.

    It prints the option to add to each `vllm serve` on this machine. Ctrl-C or SIGTERM writes its memory to its disks
    and stops it. A second signal stops it at once.
    """
    from memplane.cli.pool import run_pool

    run_pool(config, dram, disk or [], socket)


@cache.command("verify")
def verify_cache(
    samples: Annotated[int, typer.Option(min=1, max=64, help="How many of each model's recent prompts to check.")] = 8,
) -> None:
    """Compute recent prompts again, and compare them with the cache.

    It names each block, in memory or on a disk, that is misplaced, lost or foreign. It drops those, and exits with 1.
    """
    from memplane.cli.cache import verify_cache

    verify_cache(samples)


@cache.command("off")
def pool_off() -> None:
    """Stop using the pool, without a restart.

    Replicas then load and store nothing, and use only their own caches. The pool keeps what it holds. This lasts until
    `memplane cache on`, across restarts too.
    """
    from memplane.cli.cache import switch_pool

    switch_pool(False)


@cache.command("on")
def pool_on() -> None:
    """Use the pool again."""
    from memplane.cli.cache import switch_pool

    switch_pool(True)


@audit.command()
def verify(
    file: Annotated[
        Path | None,
        typer.Argument(help="A file from `audit export`, which needs no server. By default, your tenant's live log."),
    ] = None,
    head: Annotated[
        str | None,
        typer.Option(
            metavar="HASH", help="A head that an earlier run printed. If the log lacks it, it was cut or rebuilt since."
        ),
    ] = None,
) -> None:
    """Check that no entry was changed, removed or moved.

    It prints the head, which is the hash of the last entry. Keep that somewhere else, for --head.
    """
    from memplane.cli.audit import verify_log

    verify_log(file, head)


@audit.command()
def export() -> None:
    """Print your tenant's audit log, as JSON Lines.

    An entry that concerns an end user has its payload only if the key has the role `curate` or `approve`.
    """
    from memplane.cli.audit import export_log

    export_log()


@oda.command("train")
def train_oda(
    model: Annotated[str, typer.Argument(help="A Hugging Face name or a folder. The head fits only these weights.")],
    text: Annotated[
        list[Path],
        typer.Argument(
            help="Text like that which the model will read and write: UTF-8 text, Markdown, PDF or JSON Lines files, "
            "or folders of them, up to 256 MiB in all."
        ),
    ],
    out: Annotated[Path, typer.Option(help="The file to write. It must not exist.")] = Path("recall-head.safetensors"),
    window: Annotated[
        int | None,
        typer.Option(
            min=16, max=1 << 16, help="How many recent tokens a local step sees. By default, 256, or 2,048 on a GPU."
        ),
    ] = None,
    width: Annotated[
        int | None,
        typer.Option(
            min=8, max=4096, help="The head's width. By default, 128, or on a GPU 1,024, which is about 30M parameters."
        ),
    ] = None,
    tokens: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=1 << 26,
            help="The most text to use. At least 60 windows are needed. By default, 131,072, or 4,194,304 on a GPU.",
        ),
    ] = None,
    share: Annotated[
        float | None,
        typer.Option(
            help="The share of steps, between 0 and 1, that get full attention at the head's own threshold. "
            "By default, 0.25."
        ),
    ] = None,
) -> None:
    """Train a recall head, which tells when a token needs the whole context.

    The model's own weights stay as they are. The work lies in OUT.work until the end, so the same command resumes a
    run that was stopped.

    Of JSON Lines it takes the strings under `content`, `reasoning_content`, `text` and `prompt`. In a folder it takes
    the files that end in .txt, .text, .md, .markdown, .pdf, .jsonl and .ndjson.
    """
    from memplane.cli.oda import train_head

    train_head(model, text, out, share, window=window, width=width, tokens=tokens)


def main() -> None:
    try:
        app()
    except CommandError as error:
        sys.exit(f"memplane: {' '.join(str(error).split())}")
