"""Showing the plan of an erasure or an expiry, and executing it."""

from typing import TYPE_CHECKING

from histvault.cli.options import EXIT_FAILED, Invocation
from histvault.cli.output import Table, out, plural
from histvault.cli.plans import agreed, finish
from histvault.runtime.retries import JOB_RETRY_SECONDS, retry_budget

if TYPE_CHECKING:
    from histvault.storage.repository import Repository
    from histvault.storage.upkeep.erasure import ErasurePlan


async def run_erasure(
    call: Invocation, repo: "Repository", plan: "ErasurePlan", yes: bool, dry_run: bool
) -> int:
    from histvault.runtime.audit import AuditLog
    from histvault.storage.upkeep import erasure
    from histvault.storage.writing import prepare_to_write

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
        await prepare_to_write(repo)
        done = await erasure.erase(repo, plan, AuditLog(call.settings))
    return finish(call, figures, f"{plural(total, 'run')} {plan.reason}", done.problems)
