"""What a reader of one run must be told, so as not to take it for the whole story."""

from histvault.filters import fields
from histvault.filters.tree import all_of, is_in
from histvault.model.record import WAITING_STATES, Record, State
from histvault.storage.repository import Repository

_UNARCHIVED = is_in(fields.STATE, *WAITING_STATES, State.RETRY_EXHAUSTED, State.SKIPPED)
_RUNS_LOOKED_AT = 100


def incompleteness(record: Record) -> str:
    if not record.archival.incomplete:
        return ""
    return f"The history of the {record.key} is incomplete: Temporal did not give all its events."


async def caveats_on(repo: Repository, record: Record) -> list[str]:
    caveats = list(filter(None, [incompleteness(record)]))
    where = all_of(_UNARCHIVED, fields.select([record.namespace], record.workflow_id))
    for run in (await repo.catalog.search(where, fields.NEWEST_FIRST, _RUNS_LOOKED_AT)).records:
        # A run without a close time is still open.
        if record.close_time and not (run.close_time and run.close_time <= record.close_time):
            state = "lost" if run.archival.lost else run.state
            return [
                *caveats,
                f"A later run of this workflow exists, {run.run_id}. It is {state}, not archived.",
            ]
    return caveats
