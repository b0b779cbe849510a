"""What the commands of upkeep share: asking before they act, and telling how it went."""

import sys
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any

import click

from histvault.cli import options
from histvault.cli.options import EXIT_FAILED, Invocation
from histvault.cli.output import Table, err, out, print_json
from histvault.errors import BadInput

if TYPE_CHECKING:
    from histvault.storage.packs.rewriting import Rewritten
    from histvault.storage.repository import Repository

_NAMES_SHOWN, _RUNS_SHOWN = 20, 10
DESTRUCTIVE = [*options.NAMESPACES, *options.CONFIRMATION, *options.OUTPUT]


def agreed(question: str, yes: bool) -> bool:
    sys.stdout.flush()
    if yes:
        return True
    try:
        return click.confirm(question, err=True)
    except click.Abort:
        raise BadInput("No answer, so nothing was changed. Add --yes to go ahead.") from None


async def tell_scope(repo: "Repository", namespaces: Collection[str] | None) -> None:
    from histvault.storage.metadata import known_namespaces

    if namespaces is not None:
        left_out = sorted(
            {*await known_namespaces(repo.catalog), *repo.summary.namespaces}.difference(namespaces)
        )
        err(scope_text(namespaces, left_out, "-A covers them all."))


def scope_text(covered: Collection[str], left_out: Collection[str], advice: str) -> str:
    def names(some: Collection[str]) -> str:
        more = len(some) - _NAMES_SHOWN
        return ", ".join(list(some)[:_NAMES_SHOWN]) + f" and {more:,} more" * (more > 0) or "none"

    text = f"Namespace{'s' * (len(covered) != 1)}: {names(covered)}."
    return f"{text} Left out: {names(left_out)}. {advice}" if left_out else text


def finish_rewrite(
    call: Invocation, figures: dict[str, Any], sentence: str, done: "Rewritten"
) -> int:
    code = finish(call, figures, sentence, done.problems)
    for name, refusal in done.undeleted.items():
        err(f"Error: {name} has been replaced, but cannot be deleted. {refusal}")
    return EXIT_FAILED if done.undeleted else code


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


def print_runs(examples: Iterable[Sequence[Any]], by_namespace: Counter[str]) -> None:
    """The first runs of a deletion, and how many there are in all."""
    shown = list(islice(examples, _RUNS_SHOWN))
    if shown:
        Table("Namespace", "WorkflowId", "RunId", "Type", "CloseTime").add(shown)
    if more := by_namespace.total() - len(shown):
        out(f"... and {more:,} more:")
        Table("Namespace", "Runs").add(sorted(by_namespace.items()))
