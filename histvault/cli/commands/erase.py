"""The command `histvault erase`."""

import re
from typing import Any

from histvault.cli import options
from histvault.cli.erasing import run_erasure
from histvault.cli.options import Invocation, command
from histvault.cli.plans import DESTRUCTIVE
from histvault.cli.reading import search_of
from histvault.errors import BadInput, NotFound


@command("erase", options.FILTER, options.run_options(required=False), DESTRUCTIVE)
async def erase(call: Invocation, yes: bool, dry_run: bool, **which: Any) -> int:
    """Remove runs for good: one, all of a workflow id, or those that match a filter."""
    from histvault.retrieval.searching import plan_search
    from histvault.storage.opening import open_repository
    from histvault.storage.upkeep.erasure import plan_erasure

    if not (which["workflow_id"] or which["query"].strip()):
        raise BadInput("Say what to erase, with --workflow-id or --query.")
    call.prepare_for_work()
    # Unlike a search, an erasure spans all namespaces only when told to.
    namespaces = None if call.settings.all_namespaces else call.namespaces or ["default"]
    search = search_of(call, **which)._replace(namespaces=namespaces)
    async with open_repository(call.settings) as repo:
        found = await plan_search(repo, search, any_state=True)
        if found.group_by or re.search(r"(?i)^\s*order\s+by", search.query):
            raise BadInput("An erasure's filter needs a condition, and no GROUP BY.")
        plan = await plan_erasure(repo, found.where)
        if not plan.digests and which["workflow_id"]:
            raise NotFound(
                f"The archive has no such run in {', '.join(namespaces or ['any namespace'])}. "
                "If an earlier erasure was interrupted, `histvault compact` finishes it."
            )
        return await run_erasure(call, repo, plan, yes, dry_run)
