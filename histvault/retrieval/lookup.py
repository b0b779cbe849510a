"""Looking up records: one run's, and those of the runs whose archiving met an error."""

from collections.abc import Collection

from histvault.errors import NotFound
from histvault.filters import fields
from histvault.filters.tree import Exists, Not, all_of, is_in
from histvault.model.record import Record, State
from histvault.model.runs import RunKey, canonical_run_id
from histvault.storage.repository import Repository


async def find_run(
    repo: Repository, namespace: str, workflow_id: str, run_id: str | None
) -> Record:
    """Its record in any state but ERASED. No run id means the latest, archived if any is."""
    catalog = repo.catalog
    if run_id:
        key = RunKey(namespace, workflow_id, canonical_run_id(run_id))
        stored = next(iter((await catalog.get([key.digest])).values()), None)
        if stored and stored.record.state is State.ERASED:
            raise NotFound(f"The {key} was erased.")
        if stored:
            return stored.record
        await repo.require_complete_catalog()
        raise NotFound(f"The archive has no {key}.")
    await repo.require_complete_catalog()
    of_workflow = all_of(is_in(fields.NAMESPACE, namespace), is_in(fields.WORKFLOW_ID, workflow_id))
    for where in (
        all_of(fields.IS_ARCHIVED, of_workflow),
        all_of(fields.IS_NOT_ERASED, of_workflow),
    ):
        if records := (await catalog.search(where, fields.NEWEST_FIRST, 1)).records:
            return records[0]
    raise NotFound(f"The archive has no run of {workflow_id!r} in namespace {namespace!r}.")


async def troubled_runs(
    repo: Repository, namespaces: Collection[str] | None, limit: int
) -> list[Record]:
    unfinished = is_in(fields.STATE, State.PENDING, State.FAILED, State.RETRY_EXHAUSTED)
    where = all_of(unfinished, Exists(fields.ERROR), fields.in_namespaces(namespaces))
    records = []
    for kind in (fields.IS_LOST, Not(fields.IS_LOST)):
        page = await repo.catalog.search(all_of(where, kind), fields.NEWEST_FIRST, limit)
        records += page.records
    return records[:limit]
