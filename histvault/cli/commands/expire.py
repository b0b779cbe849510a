"""The command `histvault expire`."""

import click

from histvault.cli.erasing import run_erasure
from histvault.cli.options import EXIT_FAILED, Invocation, command
from histvault.cli.output import err, plural
from histvault.cli.plans import DESTRUCTIVE, tell_scope


@command(
    "expire",
    [click.option("--trust-clock", is_flag=True, help="Go by this machine's clock alone.")],
    DESTRUCTIVE,
)
async def expire(call: Invocation, trust_clock: bool, yes: bool, dry_run: bool) -> int:
    """Erase the runs that are older than their rule keeps them."""
    from histvault.filters.fields import select
    from histvault.model.times import now
    from histvault.storage.opening import open_repository
    from histvault.storage.upkeep.erasure import plan_expiry

    call.prepare_for_work()
    async with open_repository(call.settings) as repo:
        await tell_scope(repo, call.namespaces)
        plan = await plan_expiry(repo, select(call.namespaces), trust_clock=trust_clock)
        code = await run_erasure(call, repo, plan, yes, dry_run)
    if plan.unconfirmed:
        err(
            f"Error: {plural(plan.unconfirmed, 'more run')} would be expired by this machine's "
            f"clock, which says {now():%Y-%m-%d %H:%M} UTC, but no recent run bears that out. If "
            "it is right, add --trust-clock."
        )
    return EXIT_FAILED if plan.unconfirmed else code
