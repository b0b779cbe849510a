"""The command `histvault grep`."""

import sys
from contextlib import aclosing
from typing import Any

import click

from histvault.cli import options
from histvault.cli.one_run import DECODING
from histvault.cli.options import EXIT_BAD_INPUT, EXIT_FAILED, Invocation, command
from histvault.cli.output import JsonItems, clear_progress, err, out, plural, printable, progress
from histvault.cli.reading import MANY_RUNS, opened_archive, search_of, tell_caveats
from histvault.errors import HistvaultError


@command(
    "grep",
    [
        click.argument("text"),
        click.option("-i", "--ignore-case", is_flag=True, help="Whatever the case of its letters."),
        click.option("--word", is_flag=True, help="Only as a whole word."),
        click.option("-E", "--regex", is_flag=True, help="TEXT is a regular expression."),
        click.option("--limit", type=click.IntRange(0), default=0, help="At most this many hits."),
    ],
    MANY_RUNS,
    DECODING,
    options.OUTPUT,
)
async def grep(call: Invocation, **asked: Any) -> int:
    """Find a text in inputs, results, signals, memos and failures.

    It exits with 0 if it found the text, 1 if it did not, and 2 if it could not search every run.
    """
    try:
        return await _grep(call, **asked)
    except HistvaultError as error:
        # As with grep, a script must be able to tell a failure from "no match".
        click.echo(f"Error: {printable(str(error), keep_lines=True)}", err=True)
        return EXIT_BAD_INPUT


async def _grep(
    call: Invocation,
    text: str,
    ignore_case: bool,
    word: bool,
    regex: bool,
    decode: bool,
    limit: int,
    **which: Any,
) -> int:
    call.prepare_for_work()
    items, count, search = JsonItems(call.output), 0, search_of(call, **which)
    async with opened_archive(call) as archive:
        finding = await archive.grep(
            text, search, ignore_case=ignore_case, word=word, regex=regex, decode=decode
        )
        with progress("runs searched") as advance:
            async with aclosing(finding.hits(advance)) as hits:
                async for hit in hits:
                    if limit and count == limit:
                        err(f"There are more hits than the limit of {limit:,}.")
                        break
                    count += 1
                    clear_progress()
                    if call.output == "text":
                        run = f"{hit.namespace}  {hit.workflow_id}  {hit.run_id}"
                        line = f"{run}  event {hit.event_id}  {hit.field}: {hit.context}"
                        out(printable(line))
                    else:
                        items.add([hit])
                    sys.stdout.flush()
        items.end()
        await tell_caveats(archive, search)
    if not count:
        within = f" of {', '.join(map(repr, call.namespaces))}" if call.namespaces else ""
        err(f"Nothing matches in {plural(finding.searched_runs, 'run')}{within}.")
    for note in finding.notes:
        err(note)
    if finding.encoded_runs:
        err("Add --decode to search them.")
    return EXIT_BAD_INPUT if finding.unreadable_runs else 0 if count else EXIT_FAILED
