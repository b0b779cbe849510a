"""The command `histvault copy`."""

from pathlib import Path

import click

from histvault.cli import options
from histvault.cli.options import EXIT_FAILED, Invocation, command
from histvault.cli.output import err, out, plural, print_json, progress


@command(
    "copy",
    [
        click.option(
            "--to", "location", required=True, metavar="DIR|URL", help="Where the copy is kept."
        ),
        click.option("-f", "--follow", is_flag=True, help="Keep the copy up to date."),
        click.option("--new", is_flag=True, help="Make it anew where an earlier one has gone."),
    ],
    options.SERVICE,
    options.OUTPUT,
)
async def copy(call: Invocation, location: str, follow: bool, new: bool) -> int:
    """Keep a second, independent archive up to date."""
    from histvault.runtime.retries import JOB_RETRY_SECONDS, retry_budget
    from histvault.settings import locate
    from histvault.storage import copy_service
    from histvault.storage.opening import open_repository
    from histvault.storage.stores import open_store

    target = open_store(locate(location, Path.cwd()), call.settings)
    if follow:
        from histvault.cli.running import until_stopped

        return await until_stopped(
            call, lambda: copy_service.follow(call.settings, target, anew=new)
        )
    call.prepare_for_work()
    async with open_repository(call.settings) as repo:
        with progress("packs") as advance:
            copier = await copy_service.start(repo, target, anew=new, progress=advance)
            with retry_budget(JOB_RETRY_SECONDS):
                done = await copier.run()
    if call.output == "text":
        state = (
            f"; the copy is complete as of {done.complete_as_of:%Y-%m-%dT%H:%M:%SZ}"
            if done.complete_as_of
            else ""
        )
        out(f"{plural(done.packs, 'pack')} copied, {done.deleted:,} deleted{state}")
    else:
        print_json(done, call.output)
    for name, cause in done.undeleted.items():
        err(f"Could not delete {name}: {cause}")
    for name in done.extra:
        err(f"The copy holds {name}, which the archive does not. It was left alone.")
    for problem in done.problems:
        err(f"Error: {problem}")
    return EXIT_FAILED if done.problems else 0
