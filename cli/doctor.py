"""`memplane doctor`."""

from pathlib import Path

from memplane.cli.output import CommandError, counted, printable
from memplane.cli.up import explaining_errors
from memplane.cluster.config.file import load_config
from memplane.cluster.launch.machine_checks import examine_machine
from memplane.cluster.launch.preflight import examine_workflows


def check_configuration(path: Path | None, repin: bool) -> None:
    with explaining_errors():
        config = load_config(path)
        try:
            findings = [*examine_machine(config), *examine_workflows(config, repin=repin)]
        except OSError as error:
            where = error.filename or config.state_dir
            raise CommandError(f"Cannot use {where} ({error.strerror}). Check the configuration's folders.") from None
    for level, message in findings:
        print(f"{level.upper():<8}{printable(message)}")
    if faults := sorted((each for each in findings if each.level != "note"), key=lambda each: each.level != "error"):
        raise CommandError(printable(faults[0].message) + (f" There are {len(faults) - 1} more." if faults[1:] else ""))
    servers = counted(len(config.tools), "tool server")
    print(f"The database, {servers}, {counted(len(config.templates), 'template')} and the policy agree.")
