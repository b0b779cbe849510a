"""The command `histvault erase`."""

import os
from collections import Counter
from contextlib import ExitStack
from typing import IO, TYPE_CHECKING, Any

import click

from histvault.cli import options
from histvault.cli.options import EXIT_FAILED, Invocation, command
from histvault.cli.output import encode_json, err, plural
from histvault.cli.plans import DESTRUCTIVE, agreed, finish, print_runs, tell_scope
from histvault.cli.reading import search_of
from histvault.cli.run_lists import NO_WAY_TO_ASK, RUN_LIST, read_run_list
from histvault.errors import BadInput, ServiceError

if TYPE_CHECKING:
    from histvault.producers.erasure_request import ErasureRequest
    from histvault.storage.repository import Repository


@command(
    "erase",
    options.FILTER,
    options.run_options(required=False),
    [
        RUN_LIST,
        click.option(
            "--family",
            is_flag=True,
            help="Also their retries, continuations, resets and descendants.",
        ),
        options.REASON,
        click.option(
            "--receipt", metavar="FILE", help="Write what was erased, and what is out of reach."
        ),
    ],
    DESTRUCTIVE,
    options.TEMPORAL,
)
async def erase(
    call: Invocation,
    run_list: str | None,
    family: bool,
    reason: str | None,
    receipt: str | None,
    yes: bool,
    dry_run: bool,
    **which: Any,
) -> int:
    """Remove runs for good: one, all of a workflow id, those that match a filter, or a list."""
    from histvault.producers.erasure_request import ErasureRequest
    from histvault.storage.opening import open_repository

    keys = read_run_list(call, run_list, which)
    if not (keys or which["workflow_id"] or which["query"].strip()):
        raise BadInput("Say what to erase, with --workflow-id, --query or --runs.")
    if run_list == "-" and not (yes or dry_run):
        raise BadInput(NO_WAY_TO_ASK)
    call.prepare_for_work()
    namespaces = sorted({key.namespace for key in keys}) if keys else call.deliberate_namespaces
    search = search_of(call, **which)._replace(namespaces=namespaces)
    request = ErasureRequest(
        search, which["workflow_id"], which["run_id"], family, "namespaces" in call.flagged, keys
    )
    async with open_repository(call.settings) as repo:
        await tell_scope(repo, None if keys else namespaces)
        await request.plan(repo, call.connection)
        runs, problems = request.selection.plan.runs, []
        if call.output == "text":
            rows = ((*key, run.workflow_type, run.close_time) for key, run in runs.items())
            print_runs(rows, Counter(key.namespace for key in runs))
        for note in request.notes:
            err(note)
        if not dry_run:
            if runs and not agreed(f"Erase {plural(len(runs), 'run')} for good?", yes):
                return EXIT_FAILED
            problems = await _execute(repo, request, reason or "", receipt)
    code = finish(
        call,
        _figures(request, dry_run),
        f"{plural(len(runs), 'run')}{' would be' * dry_run} erased",
        problems,
    )
    for shortfall in request.shortfalls:
        err(f"Error: {shortfall}")
    return EXIT_FAILED if request.shortfalls else code


def _figures(request: "ErasureRequest", dry_run: bool) -> dict[str, Any]:
    from histvault.retrieval.receipt import ListedRun

    plan = request.selection.plan
    return {
        "runs": len(plan.runs),
        "byNamespace": Counter(key.namespace for key in plan.runs),
        "dryRun": dry_run,
        **({"plan": list(map(ListedRun.of, plan.runs))} if dry_run else {}),
        "held": [ListedRun.of(*each) for each in plan.held.items()],
        "unjudged": len(request.selection.unjudged),
        "notes": request.notes,
    }


async def _execute(
    repo: "Repository", request: "ErasureRequest", reason: str, receipt: str | None
) -> list[str]:
    """Also with no runs, since that finishes an erasure that was interrupted."""
    from histvault.cli.running import run_logs
    from histvault.model.times import now
    from histvault.retrieval.receipt import ListedRun, Receipt, out_of_reach
    from histvault.runtime.audit import AuditLog, local_user
    from histvault.runtime.retries import JOB_RETRY_SECONDS, retry_budget
    from histvault.storage.upkeep import erasure
    from histvault.storage.writing import prepare_to_write

    plan, logs = request.selection.plan, run_logs(repo)
    with ExitStack() as resources, retry_budget(JOB_RETRY_SECONDS):
        file = resources.enter_context(_new_private_file(receipt)) if receipt else None
        remaining = await out_of_reach(repo, request.selection) if file else []
        await prepare_to_write(repo)
        problems = (await erasure.erase(repo, plan, AuditLog(repo.settings), reason)).problems
        for run_log in logs:
            try:
                await run_log.forget_erased_runs()
            except ServiceError as error:
                problems.append(
                    f"A run log holds rows of these runs until it is next written. {error}"
                )
        if file:
            record = Receipt(
                archive_id=repo.archive_id,
                erased_at=now(),
                erased_by=local_user(),
                reason=reason,
                ledger=repo.ledger.head,
                complete=not (problems or request.shortfalls),
                erased=list(map(ListedRun.of, plan.runs)),
                held=[ListedRun.of(*each) for each in plan.held.items()],
                problems=problems + request.shortfalls,
                out_of_reach=remaining,
            )
            file.write(encode_json(record, "json") + b"\n")
    return problems


def _new_private_file(path: str) -> IO[bytes]:
    """An earlier receipt cannot be made again, so it is never overwritten."""
    try:
        return open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600))
    except OSError as error:
        raise BadInput(
            f"Nothing was erased, because the receipt cannot be written: {error}"
        ) from None
