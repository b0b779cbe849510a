"""The command `histvault compact`."""

from histvault.cli.options import Invocation, command
from histvault.cli.plans import DESTRUCTIVE
from histvault.cli.rewriting import run_rewrite


@command("compact", DESTRUCTIVE)
async def compact(call: Invocation, yes: bool, dry_run: bool) -> int:
    """Merge small packs, and finish interrupted erasures."""
    from histvault.storage.opening import open_repository
    from histvault.storage.upkeep.compaction import plan_compaction

    call.prepare_for_work()
    async with open_repository(call.settings) as repo:
        return await run_rewrite(
            call, repo, await plan_compaction(repo, call.own_namespaces), yes, dry_run
        )
