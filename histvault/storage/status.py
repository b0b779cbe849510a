"""Is everything archived, and how long until retention takes what is not?"""

from collections.abc import Collection
from datetime import datetime, timedelta

import msgspec

from histvault.filters.fields import LOST, NAMESPACE, STATE, in_namespaces
from histvault.filters.tree import Not, all_of, is_in
from histvault.record import WAITING_STATES, State
from histvault.storage.catalogs import Catalog
from histvault.storage.checkpoints import known_namespaces, load_checkpoint, load_namespace
from histvault.times import EPOCH, now


class NamespaceStatus(msgspec.Struct, rename="camel"):
    namespace: str
    runs: dict[State, int]
    # Those RETRY_EXHAUSTED runs that Temporal has deleted.
    lost: int = 0
    retention_seconds: float | None = None
    # Every run that closed before this has a record.
    scanned_until: datetime | None = None
    oldest_unarchived_age_seconds: float | None = None
    seconds_left: float | None = None


async def read_status(
    catalog: Catalog, namespaces: Collection[str] | None
) -> list[NamespaceStatus]:
    within = in_namespaces(namespaces)
    tallies = await catalog.tally(all_of(within), [STATE, NAMESPACE])
    is_lost = all_of(is_in(STATE, State.RETRY_EXHAUSTED), is_in(LOST, True))
    unfinished = is_in(STATE, *WAITING_STATES, State.RETRY_EXHAUSTED)
    at_risk = await catalog.tally(all_of(within, unfinished, Not(is_lost)), [NAMESPACE])
    earliest = {tally.group[0]: tally.earliest_close for tally in at_risk}

    names = await known_namespaces(catalog) if namespaces is None else namespaces
    statuses = {
        name: NamespaceStatus(name, dict.fromkeys(State, 0))
        for name in sorted({*names, *(tally.group[1] for tally in tallies)})
    }
    for (state, name), count, _ in tallies:
        statuses[name].runs[State(state)] = count
    for (name,), count, _ in await catalog.tally(all_of(within, is_lost), [NAMESPACE]):
        if name in statuses:
            statuses[name].lost = count
    for name, status in statuses.items():
        checkpoint = await load_checkpoint(catalog, name)
        status.retention_seconds = retention = (
            await load_namespace(catalog, name)
        ).retention_seconds
        if checkpoint.settled_until > EPOCH:
            status.scanned_until = checkpoint.settled_until
        # Until a scan has said otherwise, a run may be about to be deleted.
        worst_case = now() - timedelta(seconds=retention) if retention else None
        if times := [
            time for time in (status.scanned_until or worst_case, earliest.get(name)) if time
        ]:
            age = max(0, round((now() - min(times)).total_seconds()))
            status.oldest_unarchived_age_seconds = age
            status.seconds_left = retention - age if retention else None
    return list(statuses.values())
