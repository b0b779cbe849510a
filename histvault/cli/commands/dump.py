"""The command `histvault dump`."""

from typing import Any

import click

from histvault.cli import options
from histvault.cli.one_run import DECODING
from histvault.cli.options import Invocation, command
from histvault.cli.output import err, plural, progress
from histvault.cli.plans import finish
from histvault.cli.reading import MANY_RUNS, opened_archive, search_of, tell_caveats
from histvault.cli.run_lists import RUN_LIST, read_run_list
from histvault.errors import BadInput


@command(
    "dump",
    [
        click.argument("folder", metavar="DIR"),
        click.option(
            "--one-per-path",
            is_flag=True,
            help="Only the newest run of each code path of each workflow type.",
        ),
        click.option(
            "--family",
            is_flag=True,
            help="Whole cases: also parents, children, retries, continuations and resets.",
        ),
        click.option("--limit", type=click.IntRange(1), help="Only the newest so many runs."),
        RUN_LIST,
    ],
    MANY_RUNS,
    DECODING,
    options.OUTPUT,
)
async def dump(
    call: Invocation,
    folder: str,
    one_per_path: bool,
    family: bool,
    limit: int | None,
    run_list: str | None,
    decode: bool,
    **which: Any,
) -> int:
    """Write one history JSON for each run into a new folder, for replay tests."""
    if not folder:
        raise BadInput("DIR is empty.")
    keys, search = read_run_list(call, run_list, which), search_of(call, **which)
    call.prepare_for_work()
    async with opened_archive(call) as archive:
        with progress("runs") as advance:
            done = await archive.dump(
                folder,
                keys or search,
                limit=limit,
                one_per_path=one_per_path,
                family=family,
                decode=decode,
                advance=advance,
            )
        await tell_caveats(archive, search)
    for note in done.notes:
        err(note)
    sentence = f"{plural(done.files, 'run')} written"
    sentence += f", one for each code path of {plural(done.runs, 'run')}" * one_per_path
    figures = {"runs": done.runs, "files": done.files, "notes": done.notes}
    return finish(call, figures, sentence, done.problems)
