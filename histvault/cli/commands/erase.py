"""The command `histvault erase`."""

import re
from typing import TYPE_CHECKING, Any

from histvault.cli import options
from histvault.cli.erasing import run_erasure
from histvault.cli.options import Invocation, command
from histvault.cli.plans import DESTRUCTIVE, tell_scope
from histvault.cli.reading import search_of
from histvault.errors import BadInput, HistvaultError, NamespaceError, NotFound, ServiceError

if TYPE_CHECKING:
    from histvault.filters.tree import Filter
    from histvault.storage.repository import Repository


@command(
    "erase", options.FILTER, options.run_options(required=False), DESTRUCTIVE, options.TEMPORAL
)
async def erase(call: Invocation, yes: bool, dry_run: bool, **which: Any) -> int:
    """Remove runs for good: one, all of a workflow id, or those that match a filter."""
    from histvault.retrieval.searching import plan_search
    from histvault.storage.opening import open_repository
    from histvault.storage.upkeep.erasure import plan_erasure

    if not (which["workflow_id"] or which["query"].strip()):
        raise BadInput("Say what to erase, with --workflow-id or --query.")
    call.prepare_for_work()
    # Unlike a search, an erasure spans all namespaces only when told to.
    namespaces = None if call.settings.all_namespaces else call.namespaces or [call.namespace]
    search = search_of(call, **which)._replace(namespaces=namespaces)
    async with open_repository(call.settings) as repo:
        found = await plan_search(repo, search, any_state=True)
        if found.group_by or re.search(r"(?i)^\s*order\s+by", search.query):
            raise BadInput("An erasure's filter needs a condition, and no GROUP BY.")
        await tell_scope(repo, namespaces)
        await _require_truly_lost(call, repo, found.where)
        plan = await plan_erasure(repo, found.where)
        if not plan.digests and which["workflow_id"]:
            raise NotFound(
                f"The archive has no such run in {', '.join(namespaces or ['any namespace'])}. "
                "If an earlier erasure was interrupted, `histvault compact` finishes it."
            )
        return await run_erasure(call, repo, plan, yes, dry_run)


async def _require_truly_lost(call: Invocation, repo: "Repository", where: "Filter") -> None:
    """Erasing the record of a run that Temporal still has would bar that run for good."""
    from histvault.filters.fields import IS_LOST, NAMESPACE
    from histvault.filters.tree import all_of

    await repo.catalog.refresh()
    if not await repo.catalog.count(lost := all_of(where, IS_LOST)):
        return
    from histvault.producers.lost import still_in_temporal
    from histvault.temporal.client import Temporal

    try:
        async with Temporal(call.connection, call.settings) as temporal:
            alive = await still_in_temporal(repo, temporal, lost)
    except (ServiceError, NamespaceError) as error:
        if any(
            not repo.summary.namespace(name).retired
            for (name,), _, _ in await repo.catalog.tally(lost, [NAMESPACE])
        ):
            raise HistvaultError(
                "Nothing was erased: Temporal must confirm that the lost runs among these are "
                f"gone. {error}"
            ) from None
        return
    if alive:
        raise HistvaultError(
            f"Nothing was erased: the {alive} is recorded as lost, but Temporal still has it. "
            "Run `histvault retry` to archive it."
        )
