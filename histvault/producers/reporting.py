"""Exporting the archive's status as metrics."""

import asyncio
import time
from collections.abc import Callable, Collection
from itertools import product

from histvault.filters.fields import NAMESPACE, STATE
from histvault.filters.tree import is_in
from histvault.model.record import State
from histvault.model.times import EPOCH, now
from histvault.retrieval.status import NamespaceStatus, read_status, unreachable_stores
from histvault.runtime import metrics
from histvault.runtime.health import Health
from histvault.storage.metadata import load_verification
from histvault.storage.repository import Repository

_INTERVAL_SECONDS = 15
# Only these states grow with the archive, so they are counted less often as that takes longer.
_FINAL_STATES = {State.ARCHIVED, State.ERASED, State.SKIPPED}
UNFINISHED_STATES = set(State) - _FINAL_STATES
_SHARE_OF_TIME_FOR_TOTALS = 0.001


async def keep_reporting(
    repo: Repository, namespaces: Callable[[], list[str]], refused: Collection[str], health: Health
) -> None:
    reported, totals_due = set[str](), 0.0
    await asyncio.sleep(1)
    while True:
        # One that has vanished from Temporal is no longer followed, but is still counted on.
        reported.update(namespaces(), (gap.namespace for gap in repo.summary.gaps))
        reported.update(name for name, state in repo.summary.namespaces.items() if state.retired)
        for status in await read_status(repo, reported, UNFINISHED_STATES):
            _export(status, is_refused=status.namespace in refused)
        if (began := time.monotonic()) >= totals_due:
            await _export_totals(repo, reported)
            totals_due = began + (time.monotonic() - began) / _SHARE_OF_TIME_FOR_TOTALS
        metrics.UNREACHABLE_STORES.set(len(await unreachable_stores(repo)))
        metrics.VERIFY_PROBLEMS.set(len(await repo.known_damage()))
        if verified := await load_verification(repo.catalog):
            metrics.VERIFY_TIME.set(verified.time.timestamp())
        health.progressed()
        await asyncio.sleep(_INTERVAL_SECONDS)


async def _export_totals(repo: Repository, namespaces: Collection[str]) -> None:
    tallies = await repo.catalog.tally(is_in(STATE, *_FINAL_STATES), [NAMESPACE, STATE])
    counts = {tally.group: tally.runs for tally in tallies}
    for group in product(namespaces, _FINAL_STATES):
        metrics.RUNS.labels(*group).set(counts.get(group, 0))


def _export(status: NamespaceStatus, *, is_refused: bool) -> None:
    name = status.namespace
    for state, count in status.runs.items():
        metrics.RUNS.labels(name, state).set(count)
    metrics.LOST_RUNS.labels(name).set(status.lost)
    metrics.OPEN_GAPS.labels(name).set(len(status.gaps))
    metrics.NAMESPACE_REFUSED.labels(name).set(is_refused and not status.retired)
    metrics.SCANNED_UNTIL.labels(name).set(
        (now() if status.retired else status.scanned_until or EPOCH).timestamp()
    )
    if status.retention_seconds:
        metrics.RETENTION.labels(name).set(status.retention_seconds)
    if status.retired or status.oldest_unarchived_age_seconds is not None:
        metrics.OLDEST_UNARCHIVED_AGE.labels(name).set(status.oldest_unarchived_age_seconds or 0)
