"""The command `histvault acknowledge`."""

import click

from histvault.cli.options import EXIT_FAILED, REASON, Invocation, command
from histvault.cli.output import err, out, plural, printable, progress
from histvault.cli.plans import DESTRUCTIVE, agreed, finish, tell_scope
from histvault.cli.repairing import REPAIRING, print_problems, repairing
from histvault.errors import BadInput


@command(
    "acknowledge",
    [
        click.argument("what", type=click.Choice(["gaps", "damage"])),
        REASON,
    ],
    REPAIRING,
    DESTRUCTIVE,
)
async def acknowledge(
    call: Invocation,
    what: str,
    reason: str | None,
    locations: tuple[str, ...],
    yes: bool,
    dry_run: bool,
) -> int:
    """Put gaps, or damage beyond repair, on record as known, which ends their alarms."""
    call.prepare_for_work()
    if what == "gaps":
        return await _gaps(call, reason or "", yes, dry_run)
    return await _damage(call, reason or "", locations, yes, dry_run)


async def _gaps(call: Invocation, reason: str, yes: bool, dry_run: bool) -> int:
    from histvault.retrieval.status import read_status
    from histvault.runtime.audit import AuditLog
    from histvault.storage.opening import open_repository
    from histvault.storage.upkeep.acknowledging import acknowledge_gaps
    from histvault.storage.writing import prepare_to_write

    async with open_repository(call.settings) as repo:
        await tell_scope(repo, call.own_namespaces)
        shown = [
            gap for status in await read_status(repo, call.own_namespaces) for gap in status.gaps
        ]
        gaps = [gap for gap in shown if gap in repo.summary.gaps]
        for gap in gaps if call.output == "text" else ():
            out(printable(str(gap)))
        if gaps and not dry_run:
            if not agreed(f"Acknowledge {plural(len(gaps), 'gap')}?", yes):
                return EXIT_FAILED
            await prepare_to_write(repo)
            namespaces = sorted({gap.namespace for gap in gaps})
            AuditLog(call.settings).record_command(
                "acknowledge gaps",
                namespaces=namespaces,
                reason=reason,
            )
            await acknowledge_gaps(repo, gaps, reason)
    finish(
        call,
        {"gaps": gaps, "dryRun": dry_run},
        f"{plural(len(gaps), 'gap')}{' would be' * dry_run} acknowledged",
        [],
    )
    for gap in (growing := [gap for gap in shown if gap not in gaps]):
        err(
            f"Error: {gap} It grows until the namespace is scanned or retired, so run `histvault "
            "archive` first."
        )
    return EXIT_FAILED if growing else 0


async def _damage(
    call: Invocation, reason: str, locations: tuple[str, ...], yes: bool, dry_run: bool
) -> int:
    from histvault.runtime.audit import AuditLog
    from histvault.storage import layout
    from histvault.storage.inspection import verified
    from histvault.storage.upkeep.acknowledging import can_be_written_off, write_off
    from histvault.storage.upkeep.verify import check_again

    prefixes = tuple(map(layout.namespace_prefix, call.own_namespaces or ())) or ("",)
    with progress("packs") as advance:
        # Nothing is given up before every way to mend it has been tried.
        async with (
            verified(call.settings, 1, advance)
            if dry_run
            else repairing(call, locations, 1, advance) as found
        ):
            repo, left = found.repo, found.problems
            await tell_scope(repo, call.own_namespaces)
            problems = [
                each for each in left if can_be_written_off(each) and each.name.startswith(prefixes)
            ]
            print_problems(problems if call.output == "text" else ())
            for advice in found.advice:
                err(advice)
            if problems and not dry_run:
                if repo.is_copy:
                    raise BadInput(
                        "This is a copy. Run `histvault copy` to mend it from its archive."
                    )
                if not agreed(f"Give up on {plural(len(problems), 'damaged object')}?", yes):
                    return EXIT_FAILED
                AuditLog(call.settings).record_command(
                    "acknowledge damage",
                    objects=[each.name for each in problems],
                    reason=reason,
                )
                await write_off(repo, problems, reason)
                left = await check_again(repo)
    sentence = f"{plural(len(problems), 'damaged object')}{' would be' * dry_run} acknowledged"
    figures = {"damage": [each.damage for each in problems], "dryRun": dry_run}
    return finish(call, figures, sentence, [] if dry_run else [str(each.damage) for each in left])
