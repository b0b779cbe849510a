"""The command `histvault hold`."""

from typing import TYPE_CHECKING, Any

import click

from histvault.cli import options
from histvault.cli.options import EXIT_FAILED, Invocation, command
from histvault.cli.output import Table, err, out, plural, print_items, print_json
from histvault.cli.plans import tell_scope
from histvault.cli.run_lists import RUN_LIST, read_run_list
from histvault.errors import BadInput, Damaged

if TYPE_CHECKING:
    from histvault.storage.holds import Hold
    from histvault.storage.repository import Repository


@command(
    "hold",
    [
        click.argument("action", type=click.Choice(["add", "list", "release"])),
        click.argument("name", required=False),
        click.option("-q", "--query", default="", help="A List Filter."),
        *options.run_options(required=False),
        RUN_LIST,
        click.option("--reason", help="Why the runs are held."),
    ],
    options.NAMESPACES,
    options.OUTPUT,
)
async def hold(call: Invocation, action: str, name: str | None, **terms: Any) -> int:
    """Add, list or release legal holds, which keep runs from erasure and expiry."""
    from histvault.storage.opening import open_repository

    if action != "list" and not name:
        raise BadInput(f"Name the hold: histvault hold {action} NAME.")
    if action != "add" and any(terms.values()):
        raise BadInput(f"`hold {action}` takes no filter, id, list or reason.")
    call.prepare_for_work()
    async with open_repository(call.settings) as repo:
        if name and action == "add":
            return await _add(call, repo, name, **terms)
        if name and action == "release":
            return await _release(repo, name)
        return await _list(call, repo, name)


async def _add(
    call: Invocation,
    repo: "Repository",
    name: str,
    query: str,
    workflow_id: str | None,
    run_id: str | None,
    run_list: str | None,
    reason: str | None,
) -> int:
    from histvault.model.runs import canonical_run_id
    from histvault.model.times import now
    from histvault.runtime.audit import AuditLog, local_user
    from histvault.storage import holds
    from histvault.storage.writing import prepare_to_write

    keys = read_run_list(call, run_list, {"query": query, "workflow_id": workflow_id}) or []
    if not ((keys or query.strip() or workflow_id) and reason):
        raise BadInput("A hold needs --reason, and --query or --workflow-id or --runs.")
    # Too wide a hold only keeps more, so with no namespace from -n it covers them all.
    namespaces = call.own_namespaces if "namespaces" in call.flagged else None
    namespaces = sorted({key.namespace for key in keys}) or namespaces
    new = holds.Hold(
        name=name,
        namespaces=namespaces or [],
        query=query.strip(),
        workflow_id=workflow_id or "",
        run_id=canonical_run_id(run_id) if run_id else "",
        listed=frozenset(keys),
        reason=reason,
        placed_by=local_user(),
        placed_at=now(),
    )
    await tell_scope(repo, None if keys else namespaces)
    runs, audit = await holds.count_covered(repo, new), AuditLog(call.settings)
    await prepare_to_write(repo)
    await holds.place(repo, new)
    audit.record_command("hold", hold=name, namespaces=namespaces)
    if call.output == "text":
        later = f", of {len(keys):,} listed" if keys else ", and any that match later"
        out(f"The hold {name!r} covers {plural(runs, 'archived run')}{later}.")
    else:
        print_json(_as_json(new, runs), call.output)
    return 0


def _as_json(terms: "Hold", runs: int | None) -> dict[str, Any]:
    import msgspec

    return {**msgspec.to_builtins(terms), "runs": runs}


async def _release(repo: "Repository", name: str) -> int:
    from histvault.runtime.audit import AuditLog
    from histvault.storage import holds
    from histvault.storage.writing import prepare_to_write

    holds.seal_named(repo, name)
    await prepare_to_write(repo)
    AuditLog(repo.settings).record_command("release", hold=name)
    staying = await holds.release(repo, name)
    out(
        f"The hold {name!r} is released. The next `expire` takes those of its runs that are past "
        "their time."
    )
    for version, cause in staying.items():
        err(f"Its terms stay in {version}. {cause}")
    return 0


async def _list(call: Invocation, repo: "Repository", only: str | None) -> int:
    from histvault.storage import holds

    listed, errors = [], []
    for name in [only] if only else sorted(repo.summary.holds):
        seal = holds.seal_named(repo, name)
        try:
            terms = await holds.read_hold(repo, seal)
            listed.append((terms, await holds.count_covered(repo, terms)))
        except (BadInput, Damaged) as error:
            errors.append(f"The hold {name!r} cannot be evaluated, which stops deletions. {error}")
    if call.output == "text":
        Table("Name", "Runs", "Namespaces", "Placed", "By", "Covers", "Reason").add(
            (
                each.name,
                runs,
                ", ".join(each.namespaces) or "all",
                each.placed_at,
                each.placed_by,
                " ".join(filter(None, (each.workflow_id, each.run_id, each.query)))
                or plural(len(each.listed), "listed run"),
                each.reason,
            )
            for each, runs in listed
        )
    else:
        print_items((_as_json(*each) for each in listed), call.output)
    for error_text in errors:
        err(f"Error: {error_text}")
    return EXIT_FAILED if errors else 0
