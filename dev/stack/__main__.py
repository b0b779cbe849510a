import sys
from pathlib import Path

import click

from dev.stack import Stack
from dev.stack.server import StackError


@click.command()
@click.argument("action", type=click.Choice(["up", "down", "clean"]))
def main(action: str) -> None:
    """Start the local servers, stop them, or stop them and delete their data."""
    stack = Stack(Path(".stack"), use_usual_ports=True)
    try:
        getattr(stack, action)()
    except StackError as error:
        sys.exit(str(error))
    if action == "up":
        for server in stack.servers:
            print(f"{server.name:<11} {server.address}")
        print("To point histvault at them:  set -a; . .stack/env; set +a")


main()
