"""The `histvault` command. Each file holds one group of commands, and loads only when used."""

import importlib
import os

import click

# By the order in which the help lists them.
_MODULE_OF_COMMAND = {
    command: module
    for module, commands in {
        "archiving": "archive produce consume replay retry reconcile",
        "searching": "list count status fields",
        "one_run": "describe show explain",
        "serving": "serve mcp",
        "data": "import export sql report runlog",
        "upkeep": "verify rebuild",
        "moving": "compact migrate",
        "erasing": "erase expire",
    }.items()
    for command in commands.split()
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULE_OF_COMMAND)

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        if name not in _MODULE_OF_COMMAND:
            from histvault.errors import suggest

            ctx.fail(f"No such command {name!r}.{suggest(name, _MODULE_OF_COMMAND)}")
        module = importlib.import_module(f"{__name__}.{_MODULE_OF_COMMAND[name]}")
        commands = (each for each in vars(module).values() if isinstance(each, click.Command))
        return next(command for command in commands if command.name == name)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="histvault")
def main() -> None:
    """Keep Temporal's closed workflow runs, and use them like live ones."""
    # gRPC would print its own account of errors that histvault reports.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
