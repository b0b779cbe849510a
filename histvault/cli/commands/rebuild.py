"""The command `histvault rebuild`."""

from histvault.cli import options
from histvault.cli.options import Invocation, command
from histvault.cli.output import plural, progress
from histvault.cli.plans import finish
from histvault.runtime.retries import JOB_RETRY_SECONDS, retry_budget


@command("rebuild", options.OUTPUT)
async def rebuild(call: Invocation) -> int:
    """Recreate the catalog from the store alone, or enrich its records anew."""
    from histvault.storage.opening import open_repository
    from histvault.storage.upkeep import rebuild as rebuilding

    call.prepare_for_work()
    async with open_repository(call.settings, "rebuild") as repo:
        with progress("packs") as advance, retry_budget(JOB_RETRY_SECONDS):
            done = await rebuilding.rebuild(repo, advance)
    sentence = f"{plural(done.packs, 'pack')} with {plural(done.copies, 'run')} indexed"
    return finish(call, {"packs": done.packs, "runs": done.copies}, sentence, done.problems)
