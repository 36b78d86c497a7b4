"""docs/reference/commands.md, from the Typer app that `memplane --help` prints."""

from collections.abc import Iterator
from typing import Any

from typer.core import TyperArgument, TyperGroup, TyperOption
from typer.main import get_command

from memplane.cli.main import app
from memplane.cli.reference.markdown import bounds, choices, code, described, link, table

Parameter = TyperArgument | TyperOption


def blocks() -> Iterator[str]:
    root = get_command(app)
    yield _index("memplane", root)
    yield from _parameters("memplane", root)
    for name, command in _subcommands("memplane", root):
        yield from _command(name, command, level=2)


def _subcommands(name: str, command: Any) -> list[tuple[str, Any]]:
    commands = command.commands if isinstance(command, TyperGroup) else {}
    return [(f"{name} {word}", each) for word, each in commands.items() if not each.hidden]


def _index(name: str, group: Any) -> str:
    rows = [[link(f"`{each}`"), _help(each, command).split("\n\n")[0]] for each, command in _subcommands(name, group)]
    return table(["Command", "What it does"], rows)


def _command(name: str, command: Any, level: int) -> Iterator[str]:
    yield f"{'#' * level} `{name}`"
    subcommands = _subcommands(name, command)
    if not subcommands:
        yield f"```text\n{_usage(name, command)}\n```"
    yield _help(name, command)
    yield from _parameters(name, command)
    if command.epilog:
        yield _paragraphs(described(command.epilog, name))
    for each, subcommand in subcommands:
        yield from _command(each, subcommand, level + 1)


def _help(name: str, command: Any) -> str:
    return _paragraphs(described(command.help, f"The command `{name}`"))


def _paragraphs(text: str) -> str:
    r"""In a help text, a paragraph that begins with \b is printed with its lines as they are."""
    return "\n\n".join(
        f"```text{paragraph[1:]}\n```" if paragraph.startswith("\b\n") else paragraph
        for paragraph in text.split("\n\n")
    )


def _usage(name: str, command: Any) -> str:
    words = [name]
    if any(isinstance(each, TyperOption) for each in command.params):
        words.append("[OPTIONS]")
    for argument in command.params:
        if isinstance(argument, TyperArgument):
            word = _placeholder(argument)
            words.append((word if argument.required else f"[{word}]") + ("..." if argument.nargs == -1 else ""))
    return " ".join(words)


def _parameters(name: str, command: Any) -> Iterator[str]:
    shown = [each for each in command.params if not each.hidden]
    if shown:
        yield table(
            ["Argument or option", "Default", "Meaning"],
            ([_spelling(each), _default(each), _meaning(name, each)] for each in shown),
        )


def _placeholder(parameter: Parameter) -> str:
    if parameter.metavar:
        return parameter.metavar.strip("[].")
    if isinstance(parameter, TyperOption) and parameter.type_descriptor.is_path:
        return "PATH"
    return "N" if parameter.min is not None else str(parameter.name).upper()


def _spelling(parameter: Parameter) -> str:
    if isinstance(parameter, TyperArgument):
        return f"`{_placeholder(parameter)}`"
    if parameter.is_flag:
        return code([*parameter.opts, *parameter.secondary_opts])
    return code(f"{flag} {_placeholder(parameter)}" for flag in parameter.opts)


def _default(parameter: Parameter) -> str:
    if parameter.required:
        return "required"
    if isinstance(parameter.show_default, str):
        return parameter.show_default
    value = parameter.default
    if value is None or value is False or value in ("", [], ()):
        return ""
    return "on" if value is True else f"`{value}`"


def _meaning(name: str, parameter: Parameter) -> str:
    sentences = [described(parameter.help, f"{_spelling(parameter)} of `{name}`")]
    allowed = parameter.type_descriptor.choices
    if allowed:
        sentences.append(f"It is {choices(getattr(each, 'value', each) for each in allowed)}.")
    limits = bounds(parameter.min, parameter.max)
    if limits:
        sentences.append(f"Range: {limits}.")
    if parameter.multiple and "repeat" not in sentences[0].lower():
        sentences.append("It can be repeated.")
    return " ".join(sentences)
