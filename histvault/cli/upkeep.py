"""Commands that check, mend, move and remove what is stored."""

import re
import sys
from typing import TYPE_CHECKING, Any

import click

from histvault.cli import options
from histvault.cli.options import EXIT_FAILED, Invocation, command
from histvault.cli.output import Table, print_json, printable, progress, say, tell
from histvault.cli.reading import search_of
from histvault.errors import BadInput, HistvaultError, NotFound
from histvault.outages import JOB_PATIENCE_SECONDS, patience

if TYPE_CHECKING:
    from histvault.record import Record
    from histvault.storage.upkeep.compaction import RewritePlan
    from histvault.storage.upkeep.erasure import ErasurePlan
    from histvault.storage.upkeep.verify import Problem
    from histvault.storage.vault import Vault

DESTRUCTIVE = [*options.NAMESPACES, *options.CONFIRMATION, *options.OUTPUT]


def _agreed(question: str, yes: bool) -> bool:
    sys.stdout.flush()
    if yes:
        return True
    try:
        return click.confirm(question, err=True)
    except click.Abort:
        raise BadInput("No answer, so nothing was changed. Add --yes to go ahead.") from None


def _finish(call: Invocation, figures: dict[str, Any], sentence: str, problems: list[str]) -> int:
    if call.output == "text":
        say(sentence)
    else:
        print_json({**figures, "problems": problems}, call.output)
    for problem in problems:
        tell(f"Error: {problem}")
    if problems:
        tell("Run `histvault verify --repair`, then this command again.")
    return EXIT_FAILED if problems else 0


def _share(text: str) -> float:
    number = text.strip().replace(",", ".")
    try:
        share = float(number[:-1]) / 100 if number.endswith("%") else float(number)
    except ValueError:
        share = 0
    if not 0 < share <= 1:
        raise BadInput(f"--sample is a share such as 5% or 0.05, not {text!r}.")
    return share


@command(
    "verify",
    [
        click.option("--sample", default="1", metavar="SHARE", help="Check this share, as 5%."),
        click.option("--repair", is_flag=True, help="Mend from another copy, or from Temporal."),
    ],
    options.PROFILE,
    options.TEMPORAL,
    options.OUTPUT,
)
async def verify(call: Invocation, sample: str, repair: bool) -> int:
    """Check every checksum, and that store and catalog agree."""
    from histvault.storage.upkeep import repair as repairs
    from histvault.storage.upkeep.verify import Verification
    from histvault.storage.vault import open_vault

    call.prepare_for_work()
    share, repaired = _share(sample), 0
    async with open_vault(call.settings) as vault:
        with progress("packs") as advance:
            checked = Verification(vault, advance)
            problems = [problem async for problem in checked.problems(share)]
        if repair and problems:
            for problem in problems:
                await repairs.repair(vault, problem, lambda runs: _refetch(call, vault, runs))
            before = {(problem.store.id, problem.pack) for problem in problems}
            again = Verification(vault).problems(only=before)
            problems = [problem async for problem in again]
            repaired = len(before - {(problem.store.id, problem.pack) for problem in problems})
        await checked.save_result(problems)
    if call.output == "text":
        for problem in problems:
            _print_problem(problem)
        mended = f", {repaired:,} packs repaired" if repair else ""
        say(
            f"{checked.packs:,} packs with {checked.copies:,} runs checked{mended}, "
            f"{len(problems):,} problems"
        )
    else:
        listed = [
            {
                "fault": each.fault,
                "store": each.store.id,
                "pack": each.pack,
                "runs": [
                    dict(zip(("namespace", "workflowId", "runId"), key, strict=True))
                    for key in each.runs
                ],
            }
            for each in problems
        ]
        figures = {"packs": checked.packs, "runs": checked.copies, "bytes": checked.bytes}
        print_json({**figures, "repaired": repaired, "problems": listed}, call.output)
    return EXIT_FAILED if problems else 0


def _print_problem(problem: "Problem") -> None:
    from histvault.storage.upkeep.verify import EXPLANATION

    say(printable(f"{problem.pack} in {problem.store.location}: {EXPLANATION[problem.fault]}"))
    for key in problem.runs:
        say(printable(f"  {key}"))


async def _refetch(call: Invocation, vault: "Vault", records: "list[Record]") -> None:
    from histvault.cli.running import archiving_job
    from histvault.close_event import CloseEvent
    from histvault.consumers.sink import deliver
    from histvault.temporal.client import Temporal
    from histvault.times import now

    try:
        async with (
            Temporal(call.connection, call.settings) as temporal,
            archiving_job(vault, temporal, redo_before=now()) as job,
        ):
            await deliver(job.sink, [CloseEvent.due_for(record) for record in records])
    except HistvaultError as error:
        tell(f"Cannot repair from Temporal. {error}")


@command("rebuild", options.OUTPUT)
async def rebuild(call: Invocation) -> int:
    """Recreate the catalog from the store alone, or enrich its records anew."""
    from histvault.storage.upkeep import rebuild as rebuilding
    from histvault.storage.vault import open_vault

    call.prepare_for_work()
    async with open_vault(call.settings, "rebuild") as vault:
        with progress("packs") as advance, patience(JOB_PATIENCE_SECONDS):
            done = await rebuilding.rebuild(vault, advance)
    sentence = f"{done.packs:,} packs with {done.copies:,} runs indexed"
    return _finish(call, {"packs": done.packs, "runs": done.copies}, sentence, done.problems)


async def _rewrite(
    call: Invocation, vault: "Vault", plan: "RewritePlan", yes: bool, dry_run: bool
) -> int:
    from histvault.storage.layout import day_prefix_of
    from histvault.storage.upkeep.compaction import carry_out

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
        return _finish(call, {"plan": rows}, f"{len(plan.packs):,} packs would be rewritten", [])
    if rows and not _agreed(f"Rewrite these {len(plan.packs):,} packs?", yes):
        return EXIT_FAILED
    with progress("packs", len(plan.packs)) as advance, patience(JOB_PATIENCE_SECONDS):
        done = await carry_out(vault, plan, advance)
    figures = {"plan": rows, "packsDeleted": len(done.deleted), "packsWritten": len(done.written)}
    sentence = f"{len(done.deleted):,} packs rewritten as {len(done.written):,}"
    return _finish(call, figures, sentence, done.problems)


@command("compact", DESTRUCTIVE)
async def compact(call: Invocation, yes: bool, dry_run: bool) -> int:
    """Merge small packs, and finish interrupted erasures."""
    from histvault.storage.upkeep.compaction import plan_compaction
    from histvault.storage.vault import open_vault

    call.prepare_for_work()
    async with open_vault(call.settings) as vault:
        return await _rewrite(
            call, vault, await plan_compaction(vault, call.namespaces), yes, dry_run
        )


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
    from histvault.storage.upkeep.compaction import plan_migration
    from histvault.storage.vault import open_vault
    from histvault.times import parse_time_or_age

    call.prepare_for_work()
    day = None if before is None else parse_time_or_age(before).date()
    async with open_vault(call.settings) as vault:
        plan = await plan_migration(vault, source, target, call.namespaces, day)
        return await _rewrite(call, vault, plan, yes, dry_run)


async def _erase(
    call: Invocation, vault: "Vault", plan: "ErasurePlan", yes: bool, dry_run: bool
) -> int:
    from histvault.audit import AuditLog
    from histvault.storage.upkeep import erasure

    by_namespace = plan.runs_by_namespace
    total = by_namespace.total()
    figures = {"runs": total, "byNamespace": by_namespace, "dryRun": dry_run}
    if call.output == "text" and total:
        Table("Namespace", "WorkflowId", "RunId", "Type", "CloseTime").add(
            (*run.key, run.workflow_type, run.close_time) for run in plan.examples
        )
        if total > len(plan.examples):
            say(f"... and {total - len(plan.examples):,} more:")
            Table("Namespace", "Runs").add(sorted(by_namespace.items()))
    if dry_run or not total:
        return _finish(call, figures, f"{total:,} runs would be {plan.reason}", [])
    if not _agreed(f"Erase {total:,} runs for good?", yes):
        return EXIT_FAILED
    with patience(JOB_PATIENCE_SECONDS):
        done = await erasure.erase(vault, plan, AuditLog(call.settings))
    return _finish(call, figures, f"{total:,} runs {plan.reason}", done.problems)


@command("erase", options.FILTER, options.run_options(required=False), DESTRUCTIVE)
async def erase(call: Invocation, yes: bool, dry_run: bool, **which: Any) -> int:
    """Remove runs for good: one, all of a workflow id, or those that match a filter."""
    from histvault.storage.searching import plan_search
    from histvault.storage.upkeep.erasure import plan_erasure
    from histvault.storage.vault import open_vault

    if not (which["workflow_id"] or which["query"].strip()):
        raise BadInput("Say what to erase, with --workflow-id or --query.")
    call.prepare_for_work()
    # Unlike a search, an erasure spans all namespaces only when told to.
    namespaces = None if call.settings.all_namespaces else call.namespaces or ["default"]
    search = search_of(call, **which)._replace(namespaces=namespaces)
    async with open_vault(call.settings) as vault:
        found = await plan_search(vault.catalog, search, any_state=True)
        if found.group_by or re.search(r"(?i)^\s*order\s+by", search.query):
            raise BadInput("An erasure's filter needs a condition, and no GROUP BY.")
        plan = await plan_erasure(vault, found.where)
        if not plan.digests and which["workflow_id"]:
            raise NotFound(
                f"The archive has no such run in {', '.join(namespaces or ['any namespace'])}. "
                "If an earlier erasure was interrupted, `histvault compact` finishes it."
            )
        return await _erase(call, vault, plan, yes, dry_run)


@command("expire", DESTRUCTIVE)
async def expire(call: Invocation, yes: bool, dry_run: bool) -> int:
    """Erase the runs that are older than their rule keeps them."""
    from histvault.filters.fields import select
    from histvault.storage.upkeep.erasure import plan_expiry
    from histvault.storage.vault import open_vault

    call.prepare_for_work()
    async with open_vault(call.settings) as vault:
        return await _erase(
            call, vault, await plan_expiry(vault, select(call.namespaces)), yes, dry_run
        )
