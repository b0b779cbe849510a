"""Commands that merge and move packs."""

from typing import TYPE_CHECKING

import click

from histvault.cli.options import EXIT_FAILED, Invocation, command
from histvault.cli.output import Table, plural, progress
from histvault.cli.plans import DESTRUCTIVE, agreed, finish
from histvault.runtime.retries import JOB_RETRY_SECONDS, retry_budget

if TYPE_CHECKING:
    from histvault.storage.repository import Repository
    from histvault.storage.upkeep.compaction import RewritePlan


async def _rewrite(
    call: Invocation, repo: "Repository", plan: "RewritePlan", yes: bool, dry_run: bool
) -> int:
    from histvault.storage.layout import day_prefix_of
    from histvault.storage.upkeep.compaction import execute

    rows = [
        {
            "day": day_prefix_of(group[0].name),
            "packs": len(group),
            "bytes": sum(ref.size for ref in group),
            "store": target.location,
        }
        for group, target in plan.groups
    ]
    if call.output == "text" and rows:
        Table("Day", "Packs", "Bytes", "Rewritten into").add(list(row.values()) for row in rows)
    if dry_run:
        return finish(
            call, {"plan": rows}, f"{plural(len(plan.packs), 'pack')} would be rewritten", []
        )
    if rows and not agreed(f"Rewrite {plural(len(plan.packs), 'pack')}?", yes):
        return EXIT_FAILED
    with progress("packs", len(plan.packs)) as advance, retry_budget(JOB_RETRY_SECONDS):
        done = await execute(repo, plan, advance)
    figures = {"plan": rows, "packsDeleted": len(done.deleted), "packsWritten": len(done.written)}
    sentence = f"{plural(len(done.deleted), 'pack')} rewritten as {len(done.written):,}"
    return finish(call, figures, sentence, done.problems)


@command("compact", DESTRUCTIVE)
async def compact(call: Invocation, yes: bool, dry_run: bool) -> int:
    """Merge small packs, and finish interrupted erasures."""
    from histvault.storage.repository import open_repository
    from histvault.storage.upkeep.compaction import plan_compaction

    call.prepare_for_work()
    async with open_repository(call.settings) as repo:
        return await _rewrite(
            call, repo, await plan_compaction(repo, call.namespaces), yes, dry_run
        )


@command(
    "migrate",
    [
        click.option(
            "--to", "target", required=True, metavar="NAME", help="A store under [stores]."
        ),
        click.option(
            "--from", "source", default="default", metavar="NAME", help="The store to empty."
        ),
        click.option(
            "--before", metavar="DATE|AGE", help="Only days before, as 2026-03-01 or 90d."
        ),
    ],
    DESTRUCTIVE,
)
async def migrate(
    call: Invocation, target: str, source: str, before: str | None, yes: bool, dry_run: bool
) -> int:
    """Move packs to another store. Run it again to resume."""
    from histvault.model.times import parse_time_or_age
    from histvault.storage.repository import open_repository
    from histvault.storage.upkeep.compaction import plan_migration

    call.prepare_for_work()
    day = None if before is None else parse_time_or_age(before).date()
    async with open_repository(call.settings) as repo:
        plan = await plan_migration(repo, source, target, call.namespaces, day)
        return await _rewrite(call, repo, plan, yes, dry_run)
