"""The command `histvault expire`."""

from histvault.cli.erasing import run_erasure
from histvault.cli.options import Invocation, command
from histvault.cli.plans import DESTRUCTIVE


@command("expire", DESTRUCTIVE)
async def expire(call: Invocation, yes: bool, dry_run: bool) -> int:
    """Erase the runs that are older than their rule keeps them."""
    from histvault.filters.fields import select
    from histvault.storage.opening import open_repository
    from histvault.storage.upkeep.erasure import plan_expiry

    call.prepare_for_work()
    async with open_repository(call.settings) as repo:
        return await run_erasure(
            call, repo, await plan_expiry(repo, select(call.namespaces)), yes, dry_run
        )
