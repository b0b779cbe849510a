"""What the commands of upkeep share: asking before they act, and telling how it went."""

import sys
from typing import Any

import click

from histvault.cli import options
from histvault.cli.options import EXIT_FAILED, Invocation
from histvault.cli.output import err, out, print_json
from histvault.errors import BadInput

DESTRUCTIVE = [*options.NAMESPACES, *options.CONFIRMATION, *options.OUTPUT]


def agreed(question: str, yes: bool) -> bool:
    sys.stdout.flush()
    if yes:
        return True
    try:
        return click.confirm(question, err=True)
    except click.Abort:
        raise BadInput("No answer, so nothing was changed. Add --yes to go ahead.") from None


def finish(call: Invocation, figures: dict[str, Any], sentence: str, problems: list[str]) -> int:
    if call.output == "text":
        out(sentence)
    else:
        print_json({**figures, "problems": problems}, call.output)
    for problem in problems:
        err(f"Error: {problem}")
    if problems:
        err("Run `histvault verify --repair`, then this command again.")
    return EXIT_FAILED if problems else 0
