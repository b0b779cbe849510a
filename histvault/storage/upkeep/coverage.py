"""How far each namespace has been archived, which the ledger keeps in case the catalog is lost."""

from datetime import timedelta

from histvault.filters.fields import IS_AWAITED, IS_LOST, NAMESPACE
from histvault.model.times import EPOCH, whole_second
from histvault.storage.ledger.inventory import Coverage
from histvault.storage.metadata import load_checkpoints
from histvault.storage.repository import Repository

_LARGEST_STEP = timedelta(hours=1)
_STEPS_PER_RETENTION = 10


async def changed_coverage(repo: Repository) -> dict[str, Coverage]:
    """Only where it has moved by a good step, so that an idle archive's ledger hardly grows."""
    catalog, changed = repo.catalog, {}
    if repo.identity.phase != "ready":
        return {}
    checkpoints = await load_checkpoints(catalog, repo.summary.namespaces)
    await catalog.refresh()
    awaited = {tally.group[0]: tally for tally in await catalog.tally(IS_AWAITED, [NAMESPACE])}
    lost = {tally.group[0]: tally for tally in await catalog.tally(IS_LOST, [NAMESPACE])}
    recorded = (await repo.ledger.inventory()).coverage
    for name, checkpoint in checkpoints.items():
        old = recorded.get(name, Coverage(EPOCH))
        until = checkpoint.settled_until
        if until == EPOCH or checkpoint.is_in_the_future:
            until = old.until
        if name in awaited and (earliest := awaited[name].earliest_close):
            until = min(until, whole_second(earliest))
        new = Coverage(
            until, *((lost[name].runs, lost[name].earliest_close) if name in lost else (0, None))
        )
        retention = repo.summary.namespace(name).retention.shortest_for(until)
        step = min(_LARGEST_STEP, retention / _STEPS_PER_RETENTION if retention else _LARGEST_STEP)
        if new.lost_runs != old.lost_runs or not old.until <= until < old.until + step:
            changed[name] = new
    return changed
