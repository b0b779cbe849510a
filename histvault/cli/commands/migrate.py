"""The command `histvault migrate`."""

import click

from histvault.cli.options import Invocation, command
from histvault.cli.plans import DESTRUCTIVE
from histvault.cli.rewriting import run_rewrite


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
    from histvault.storage.opening import open_repository
    from histvault.storage.upkeep.compaction import plan_migration

    call.prepare_for_work()
    day = None if before is None else parse_time_or_age(before).date()
    async with open_repository(call.settings) as repo:
        plan = await plan_migration(repo, source, target, call.own_namespaces, day)
        return await run_rewrite(call, repo, plan, yes, dry_run)
