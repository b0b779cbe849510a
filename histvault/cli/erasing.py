"""Commands that remove runs for good."""

import re
from typing import TYPE_CHECKING, Any

from histvault.cli import options
from histvault.cli.options import EXIT_FAILED, Invocation, command
from histvault.cli.output import Table, out, plural
from histvault.cli.plans import DESTRUCTIVE, agreed, finish
from histvault.cli.searching import search_of
from histvault.errors import BadInput, NotFound
from histvault.runtime.retries import JOB_RETRY_SECONDS, retry_budget

if TYPE_CHECKING:
    from histvault.storage.repository import Repository
    from histvault.storage.upkeep.erasure import ErasurePlan


async def _erase(
    call: Invocation, repo: "Repository", plan: "ErasurePlan", yes: bool, dry_run: bool
) -> int:
    from histvault.runtime.audit import AuditLog
    from histvault.storage.upkeep import erasure

    by_namespace = plan.runs_by_namespace
    total = by_namespace.total()
    figures = {"runs": total, "byNamespace": by_namespace, "dryRun": dry_run}
    if call.output == "text" and total:
        Table("Namespace", "WorkflowId", "RunId", "Type", "CloseTime").add(
            (*run.key, run.workflow_type, run.close_time) for run in plan.examples
        )
        if total > len(plan.examples):
            out(f"... and {total - len(plan.examples):,} more:")
            Table("Namespace", "Runs").add(sorted(by_namespace.items()))
    if dry_run or not total:
        return finish(call, figures, f"{plural(total, 'run')} would be {plan.reason}", [])
    if not agreed(f"Erase {plural(total, 'run')} for good?", yes):
        return EXIT_FAILED
    with retry_budget(JOB_RETRY_SECONDS):
        done = await erasure.erase(repo, plan, AuditLog(call.settings))
    return finish(call, figures, f"{plural(total, 'run')} {plan.reason}", done.problems)


@command("erase", options.FILTER, options.run_options(required=False), DESTRUCTIVE)
async def erase(call: Invocation, yes: bool, dry_run: bool, **which: Any) -> int:
    """Remove runs for good: one, all of a workflow id, or those that match a filter."""
    from histvault.retrieval.searching import plan_search
    from histvault.storage.repository import open_repository
    from histvault.storage.upkeep.erasure import plan_erasure

    if not (which["workflow_id"] or which["query"].strip()):
        raise BadInput("Say what to erase, with --workflow-id or --query.")
    call.prepare_for_work()
    # Unlike a search, an erasure spans all namespaces only when told to.
    namespaces = None if call.settings.all_namespaces else call.namespaces or ["default"]
    search = search_of(call, **which)._replace(namespaces=namespaces)
    async with open_repository(call.settings) as repo:
        found = await plan_search(repo.catalog, search, any_state=True)
        if found.group_by or re.search(r"(?i)^\s*order\s+by", search.query):
            raise BadInput("An erasure's filter needs a condition, and no GROUP BY.")
        plan = await plan_erasure(repo, found.where)
        if not plan.digests and which["workflow_id"]:
            raise NotFound(
                f"The archive has no such run in {', '.join(namespaces or ['any namespace'])}. "
                "If an earlier erasure was interrupted, `histvault compact` finishes it."
            )
        return await _erase(call, repo, plan, yes, dry_run)


@command("expire", DESTRUCTIVE)
async def expire(call: Invocation, yes: bool, dry_run: bool) -> int:
    """Erase the runs that are older than their rule keeps them."""
    from histvault.filters.fields import select
    from histvault.storage.repository import open_repository
    from histvault.storage.upkeep.erasure import plan_expiry

    call.prepare_for_work()
    async with open_repository(call.settings) as repo:
        return await _erase(
            call, repo, await plan_expiry(repo, select(call.namespaces)), yes, dry_run
        )
