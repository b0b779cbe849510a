"""Showing the plan of a compaction or a migration, and executing it."""

from typing import TYPE_CHECKING

from histvault.cli.options import EXIT_FAILED, Invocation
from histvault.cli.output import Table, plural, progress
from histvault.cli.plans import agreed, finish, finish_rewrite, tell_scope
from histvault.runtime.retries import JOB_RETRY_SECONDS, retry_budget

if TYPE_CHECKING:
    from histvault.storage.repository import Repository
    from histvault.storage.upkeep.compaction import RewritePlan


async def run_rewrite(
    call: Invocation, repo: "Repository", plan: "RewritePlan", yes: bool, dry_run: bool
) -> int:
    from histvault.storage.layout import day_prefix_of
    from histvault.storage.upkeep.compaction import execute, merge_further
    from histvault.storage.writing import prepare_to_write

    await tell_scope(repo, call.own_namespaces)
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
        await prepare_to_write(repo, adds_runs=plan.cause == "moved")
        done = await execute(repo, plan, advance)
        if plan.cause == "merged":
            await merge_further(repo, call.own_namespaces, done)
    figures = {"plan": rows, "packsDeleted": len(done.deleted), "packsWritten": len(done.written)}
    sentence = f"{plural(len(done.deleted), 'pack')} rewritten as {len(done.written):,}"
    return finish_rewrite(call, figures, sentence, done)
