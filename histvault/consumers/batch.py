"""Archiving one batch of close events: claim, fetch, pack, commit."""

import asyncio
import secrets
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import datetime, timedelta
from itertools import repeat
from typing import NamedTuple

import msgspec
from google.protobuf.message import DecodeError

from histvault.consumers import states
from histvault.consumers.fetching import (
    best_history,
    description_if_needed,
    is_another_ending,
    pending_to_keep,
)
from histvault.consumers.outcomes import Outcome, outcome_of
from histvault.errors import HistvaultError, NamespaceError
from histvault.model.close_event import CloseEvent, hints_of
from histvault.model.record import Record, State
from histvault.model.rules import Rule
from histvault.model.runs import Namespace
from histvault.model.times import EPOCH, now
from histvault.runtime import metrics
from histvault.runtime.limits import WeightedSemaphore
from histvault.runtime.logs import log
from histvault.runtime.retries import retry_budget
from histvault.runtime.tasks import cancel_all, run_all
from histvault.storage.catalogs.base import Stored
from histvault.storage.namespaces import admit_by_name
from histvault.storage.packs.copies import fresh_copy, stored_copy
from histvault.storage.packs.histories import PackFinder
from histvault.storage.packs.indexing import UNENRICHED
from histvault.storage.packs.packer import Packer
from histvault.storage.repository import Repository
from histvault.temporal.client import Temporal
from histvault.temporal.rpc import Refused, RunGone

_FLUSH_SECONDS = 5.0
_SECONDS_TO_CLEAN_UP = 3


class BatchContext(NamedTuple):
    """What all batches of one process share."""

    repo: Repository
    temporal: Temporal
    # Bytes of uncompressed history.
    memory: WeightedSemaphore
    # Archive again the runs whose copy is older than this.
    redo_before: datetime | None
    # Called whenever a run has been dealt with.
    on_progress: Callable[[], None]


class Batch:
    """Close events of one namespace that are claimed, fetched, packed and committed together."""

    def __init__(
        self,
        context: BatchContext,
        events: dict[str, CloseEvent],
        turns: asyncio.Semaphore,
        *,
        alone: bool,
    ) -> None:
        self._context, self._repo, self._temporal = context, context.repo, context.temporal
        self._events, self._alone = events, alone
        self._claim = secrets.token_hex(6)
        self._turns, self._name = turns, next(iter(events.values())).namespace
        self._namespace: Namespace | NamespaceError = NamespaceError()
        self._stored: dict[str, Stored] = {}
        self._packer = Packer(context.repo, self._stored)
        self._finder = PackFinder(context.repo, {event.key for event in events.values()})
        # What becomes of the claims that end without a new copy.
        self._endings: dict[str, Record] = {}
        self._outcomes: dict[str, Outcome] = {}
        # Left unclaimed, because each must go alone.
        self.suspects: dict[str, CloseEvent] = {}

    async def run(self) -> Counter[Outcome]:
        """On return every run's record is final or has a `dueAt`, except those of `suspects`."""
        # Exported as zero, so that an alert sees the first one as an increase.
        metrics.FAILED.labels(self._name), metrics.LOST.labels(self._name)
        try:
            self._namespace = await admit_by_name(self._repo, self._temporal, self._name)
        except NamespaceError as error:
            log.warning("deferring a namespace's runs", cause=str(error))
            self._namespace = error
        try:
            with metrics.DURATION.time():
                await self._claim_all()
                async with self._packer:
                    await self._work_and_flush()
                await self._end_claims(self._endings)
        except (HistvaultError, asyncio.CancelledError):
            await self._release_claims()
            raise
        return self._count_outcomes()

    async def _work_and_flush(self) -> None:
        """What has been fetched is stored soon, however slowly the rest comes, and on a stop."""
        ours = list(filter(self._is_ours, self._stored))
        # Kafka's partitions shuffle them, and runs that closed together compress better together.
        ours.sort(key=lambda digest: self._events[digest].close_time or EPOCH)
        workers = min(len(ours), self._repo.settings.concurrency)
        working = asyncio.ensure_future(run_all(map(self._work_off, repeat(iter(ours), workers))))
        try:
            while not (await asyncio.wait([working], timeout=_FLUSH_SECONDS))[0]:
                await self._packer.flush()
            working.result()
        except asyncio.CancelledError:
            await cancel_all([working])
            with suppress(HistvaultError, TimeoutError), retry_budget(0):
                await asyncio.wait_for(self._packer.finish(), _SECONDS_TO_CLEAN_UP)
            raise
        finally:
            await cancel_all([working])

    async def _work_off(self, waiting: Iterator[str]) -> None:
        """It keeps its turn to the end, so that earlier batches finish first."""
        async with self._turns:
            for digest in waiting:
                await self._work_on(digest)
                self._context.on_progress()

    async def _claim_all(self) -> None:
        time, policy = now(), self._repo.policy.digest

        def decide(digest: str, record: Record | None) -> Record | None:
            event = self._events[digest]
            self.suspects.pop(digest, None)
            is_ours = record and record.archival.claim == self._claim
            if is_ours or not states.is_claimable(event, record, policy, time):
                return None
            due_at = states.due_in(states.ABANDONED_AFTER, event, self._retention(event), time)
            claim = states.claimed(event, record, self._claim, due_at)
            if claim.archival.takeovers >= states.ALONE_FROM_TAKEOVER and not self._alone:
                self.suspects[digest] = event
                return None
            return claim

        # Most runs are new, so creating their records beats reading first.
        absent = {digest: None for digest, event in self._events.items() if not event.due}
        presumed = None if self._context.redo_before else absent
        self._stored |= await self._repo.catalog.update(self._events, decide, presumed)

    def _retention(self, run: CloseEvent | Record) -> timedelta | None:
        return self._repo.summary.namespace(run.namespace).retention.shortest_for(
            run.close_time or now()
        )

    def _is_ours(self, digest: str) -> bool:
        record = self._stored[digest].record
        if record.state is State.ARCHIVED:
            return self._is_replayed(record) or self._events[digest].differs_from(record)
        return record.archival.claim == self._claim

    def _is_replayed(self, record: Record) -> bool:
        archived_at, redo_before = record.archival.archived_at, self._context.redo_before
        return archived_at is not None and redo_before is not None and archived_at < redo_before

    async def _work_on(self, digest: str) -> None:
        record = self._stored[digest].record
        try:
            if record.archival.takeovers > states.UNENRICHED_FROM_TAKEOVER:
                raise Refused("Every attempt to archive this run ended the process.")
            try:
                await self._archive(digest, record)
            except (RunGone, NamespaceError) as error:
                await self._do_without_temporal(digest, record, error)
        except (Refused, DecodeError) as error:
            log.warning("could not archive a run", **record.key._asdict(), cause=str(error))
            metrics.FAILED.labels(record.namespace).inc()
            self._outcomes[digest] = Outcome.FAILED
            limit, retention = self._repo.settings.max_attempts, self._retention(record)
            self._endings[digest] = states.failed(record, str(error), limit, retention, now())

    async def _archive(self, digest: str, record: Record) -> None:
        event, namespace = self._events[digest], self._namespace
        if isinstance(namespace, NamespaceError):
            raise NamespaceError(str(namespace))
        is_new = record.state is not State.ARCHIVED
        rule = self._rule_for(event)
        described = None
        # Hints alone never turn a run away, and without a size it cannot be given memory.
        if (
            not all(hints_of(event).values())
            or (is_new and (rule.skip or rule.delay or self._repo.has_expired(event)))
            # A second go must not end with less than the listing gave the first.
            or (event.listed is None and (event.due or not is_new))
        ):
            described = await self._temporal.description(event.key)
            truth = described.event
            event = msgspec.structs.replace(event, **hints_of(truth), listed=truth.listed)
            record = msgspec.structs.replace(record, **hints_of(event)) if is_new else record
            if ending := self._turned_away(event, record, is_new):
                self._endings[digest] = ending
                return

        outline_only = record.archival.takeovers >= states.UNENRICHED_FROM_TAKEOVER or (
            record.archival.minimal == UNENRICHED and not self._is_replayed(record)
        )
        async with self._context.memory.hold(self._weight(event)):
            parsed = await best_history(self._temporal, event.key, outline_only=outline_only)
            if parsed is None:
                self._endings[digest] = _still_open(record)
                return
            described = described or await description_if_needed(self._temporal, event.key, parsed)
            if described and event.listed is None:
                event = msgspec.structs.replace(event, listed=described.event.listed)
            pending = pending_to_keep(described, parsed)
            copy = fresh_copy(self._repo, namespace, event, parsed, record, pending=pending)
            if is_new or self._is_replayed(record) or is_another_ending(copy.entry, parsed, record):
                metrics.PAYLOAD_SIZE.observe(len(parsed.history))
                del parsed
                await self._packer.add(copy)

    def _rule_for(self, event: CloseEvent) -> Rule:
        return self._repo.policy.rule_for(event.namespace, event.workflow_type, event.status)

    def _turned_away(self, truth: CloseEvent, record: Record, is_new: bool) -> Record | None:
        if truth.close_time is None:
            return _still_open(record)
        rule, policy = self._rule_for(truth), self._repo.policy.digest
        if is_new and (rule.skip or self._repo.has_expired(truth)):
            return states.skipped(record, policy)
        if is_new and rule.delay and not truth.immediate:
            due_at = truth.close_time + rule.delay
            if retention := self._retention(truth):
                due_at = min(due_at, states.last_safe_time(truth.close_time, retention))
            if due_at > now():
                return states.pending(record, due_at, policy=policy)
        return None

    async def _do_without_temporal(self, digest: str, record: Record, error: Exception) -> None:
        try:
            # Only the run's own namespace can say that it is gone.
            if isinstance(error, RunGone):
                await admit_by_name(self._repo, self._temporal, self._name)
        except NamespaceError as refusal:
            error = refusal
        if record.state is State.ARCHIVED:
            if self._is_replayed(record) and not await self._use_stored_copy(record):
                raise Refused("Neither Temporal nor the store has an intact copy.")
        elif isinstance(error, NamespaceError):
            self._outcomes[digest] = Outcome.FAILED
            due_at = now() + states.DEFERRAL
            self._endings[digest] = states.pending(record, due_at, error=str(error))
        # An earlier attempt may have got as far as its pack.
        elif not await self._use_stored_copy(record):
            self._endings[digest] = states.lost(record)
            if not record.archival.lost:
                log.error("LOST: Temporal deleted a run unarchived", **record.key._asdict())
                metrics.LOST.labels(record.namespace).inc()
                self._outcomes[digest] = Outcome.LOST

    async def _use_stored_copy(self, record: Record) -> bool:
        async with self._context.memory.hold(self._weight(record)):
            if copy := await stored_copy(self._repo, self._finder, record):
                await self._packer.add(copy)
        return copy is not None

    def _weight(self, run: CloseEvent | Record) -> int:
        return run.history_size_bytes or self._context.memory.capacity // 4

    async def _end_claims(self, endings: dict[str, Record]) -> None:
        def decide(digest: str, record: Record | None) -> Record | None:
            return endings[digest] if record and record.archival.claim == self._claim else None

        self._stored |= await self._repo.catalog.update(endings, decide, self._stored)

    async def _release_claims(self) -> None:
        """An orderly stop must not count against its runs as a crash would."""
        unfinished = {
            digest: states.pending(stored.record, now())
            for digest, stored in self._stored.items()
            if stored.record.archival.claim == self._claim and digest not in self._packer.committed
        }
        with suppress(HistvaultError, TimeoutError), retry_budget(0):
            await asyncio.wait_for(self._end_claims(unfinished), _SECONDS_TO_CLEAN_UP)

    def _count_outcomes(self) -> Counter[Outcome]:
        counts, time, lag = Counter[Outcome](), now(), metrics.LAG.labels(self._name)
        for digest, (record, _) in self._stored.items():
            if committed := self._packer.committed.get(digest):
                counts[Outcome.ARCHIVED] += 1
                if committed.close_time and record.state is not State.ARCHIVED:
                    lag.observe(max(0, (time - committed.close_time).total_seconds()))
            elif digest not in self.suspects:
                # Another process's copy may have won meanwhile.
                left = self._packer.superseded.get(digest, record)
                counts[self._outcomes.get(digest) or outcome_of(left)] += 1
        metrics.ARCHIVED.labels(self._name).inc(counts[Outcome.ARCHIVED])
        return counts


def _still_open(record: Record) -> Record:
    still_open = msgspec.structs.replace(record, status=None, close_time=None)
    return states.pending(still_open, now() + states.ABANDONED_AFTER)
