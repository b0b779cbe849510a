"""The `histvault` command. Each of its commands is loaded only when it is used."""

import importlib
import keyword
import os

import click

from histvault.cli.help import examples_of, write_commands

_COMMANDS = sorted(
    name.removesuffix(".py").removesuffix("_")
    for name in os.listdir(f"{__path__[0]}/commands")  # noqa: PTH208
    if not name.startswith("_")
)


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return _COMMANDS

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        if name not in _COMMANDS:
            from histvault.errors import suggest

            ctx.fail(f"No such command {name!r}.{suggest(name, _COMMANDS)}")
        module = importlib.import_module(
            f"{__name__}.commands.{name}{'_' * keyword.iskeyword(name)}"
        )
        commands = (each for each in vars(module).values() if isinstance(each, click.Command))
        command = next(command for command in commands if command.name == name)
        command.epilog = examples_of(name)
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        write_commands(self, ctx, formatter)


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="`histvault COMMAND --help` lists a command's options, and ends with an example.",
)
@click.version_option(package_name="histvault")
def main() -> None:
    """Keep Temporal's closed workflow runs, and use them like live ones."""
    # gRPC would print its own account of errors that histvault reports.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
