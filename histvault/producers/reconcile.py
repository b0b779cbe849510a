"""Reconciliation: looking Temporal's runs up in the catalog, as its index is late and wrong."""

import asyncio
from contextlib import suppress
from datetime import datetime, timedelta

import msgspec

from histvault.consumers.sink import Sink, deliver
from histvault.model.close_event import CloseEvent
from histvault.model.record import WAITING_STATES, State
from histvault.model.times import EPOCH, now, whole_second
from histvault.producers.gaps import withdraw_gap
from histvault.producers.listing import END_OF_TIME, RUNS_PER_WINDOW, Lister
from histvault.producers.scan import SETTLING_TIME, Scan
from histvault.producers.sweep import revive
from histvault.runtime import metrics
from histvault.runtime.limits import RateLimiter
from histvault.runtime.logs import log
from histvault.runtime.tasks import run_all
from histvault.storage.ledger.summary import Gap
from histvault.storage.repository import Repository
from histvault.temporal.rpc import ListFailed, Refused, RunGone

_DESCRIBES_AT_ONCE = 16
# In the background reconciliation leaves most of the budget to the scan and the consumers.
_BACKGROUND_PAGES_PER_SECOND = 1
_BACKGROUND_DESCRIBES_PER_SECOND = 50
_SECONDS_FOR_A_LIVE_PIPELINE = 5


class Findings(msgspec.Struct, rename="camel"):
    """The counts of one reconciliation. All but `lost` and `gaps` are of what Temporal has."""

    namespace: str
    archived: int = 0
    pending: int = 0
    skipped: int = 0
    erased: int = 0
    missing: int = 0
    lost: int = 0
    # Closed executions of kinds that histvault does not archive.
    not_covered: int = 0
    gaps: list[Gap] = []


class Reconciler:
    """The check of one namespace's runs in Temporal against the catalog."""

    def __init__(self, repo: Repository, lister: Lister, sink: Sink | None) -> None:
        """Without a sink it only counts."""
        self._repo, self._lister, self._sink = repo, lister, sink
        self.findings = Findings(lister.namespace)

    async def check(self, runs: list[CloseEvent]) -> None:
        by_digest = {run.key.digest: run for run in runs}
        stored = await self._repo.catalog.get(by_digest)
        found, to_send, exhausted = self.findings, [], []
        for digest, run in by_digest.items():
            record = stored[digest].record if digest in stored else None
            if record is None and self._repo.has_expired(run):
                found.erased += 1
            elif record is None:
                found.missing += 1
                to_send.append(run)
            elif record.state is State.ARCHIVED:
                if run.differs_from(record):
                    to_send.append(run)
                found.missing += record.archival.incomplete
                found.archived += not record.archival.incomplete
            elif record.state is State.RETRY_EXHAUSTED:
                found.missing += not record.archival.lost
                exhausted.append(digest)
            elif record.state is State.ERASED:
                found.erased += 1
            else:
                found.pending += record.state in WAITING_STATES
                found.skipped += record.state is State.SKIPPED
                if record.archival.policy not in (None, self._repo.policy.digest):
                    to_send.append(run)
        if self._sink and (to_send or exhausted):
            log.info(
                "reconciliation found runs",
                namespace=found.namespace,
                runs=len(to_send + exhausted),
            )
            metrics.RECONCILED.labels(found.namespace).inc(len(to_send))
            await deliver(self._sink, to_send + await revive(self._repo.catalog, exhausted))

    async def check_running(self, token: bytes, limiter: RateLimiter) -> bytes:
        """Describe one page of the runs listed as running. Returns the next page's token."""
        slots, closed = asyncio.Semaphore(_DESCRIBES_AT_ONCE), []

        async def describe(run: CloseEvent) -> None:
            async with slots:
                await limiter.acquire()
                with suppress(RunGone, Refused):
                    if (truth := await self._lister.temporal.describe(run.key)).status:
                        closed.append(truth)

        try:
            page, token = await anext(self._lister.running(token))
        except Refused:
            # A saved token may not survive an upgrade of the server.
            if not token:
                raise
            return b""
        await run_all(map(describe, page))
        await self.check(closed)
        return token

    async def check_unlisted(self) -> None:
        """A gap ends when Temporal lists all its runs. One that was deleted meanwhile is lost."""
        for gap in list(self._lister.unlisted):
            runs = await self._lister.try_again(gap)
            if self._sink and runs:
                await deliver(self._sink, runs)
                if len(runs) >= (gap.runs or 0):
                    await withdraw_gap(self._repo, gap)

    async def step(self, scan: Scan, until: datetime, *, in_background: bool) -> bool:
        """Go on from the checkpoint for a bounded while. Returns whether a whole pass ended."""
        checkpoint, checked = scan.checkpoint, 0
        await self.check_unlisted()
        pages = RateLimiter(_BACKGROUND_PAGES_PER_SECOND if in_background else 0)
        async for page, listed_until in self._lister.walk(checkpoint.reconciled_until, until):
            await self.check(page)
            await pages.acquire()
            checked += len(page)
            if listed_until and listed_until < until and checked >= RUNS_PER_WINDOW:
                checkpoint.reconciled_until = listed_until
                break
        else:
            checkpoint.reconciled_until = EPOCH
        describes = RateLimiter(_BACKGROUND_DESCRIBES_PER_SECOND if in_background else 0)
        try:
            checkpoint.running_token = await self.check_running(checkpoint.running_token, describes)
        except ListFailed as error:
            # The row has no close time to be left out by, and closed runs must not wait for it.
            namespace, checkpoint.running_token = self._lister.namespace, b""
            log.warning("cannot list the running runs", namespace=namespace, cause=str(error))
        await scan.save()
        return checkpoint.reconciled_until == EPOCH

    async def keep_reconciling(self, scan: Scan) -> None:
        pause = self._repo.settings.reconcile_pause_seconds
        while True:
            if await self.step(scan, scan.checkpoint.settled_until, in_background=True):
                await asyncio.sleep(pause)

    async def whole_pass(self, scan: Scan) -> Findings:
        """With a sink it leaves no run without a record, so it counts as a scan."""
        await self.check_unlisted()
        began = whole_second(now())
        very_recent: list[CloseEvent] = []
        windows: list[tuple[datetime, datetime]] = []
        horizon = began - timedelta(seconds=_SECONDS_FOR_A_LIVE_PIPELINE)
        # Past our own clock, which may be behind Temporal's.
        async for page, listed_until in self._lister.walk(EPOCH, END_OF_TIME):
            windows += [(min(listed_until, began), now())] if listed_until else []
            very_recent += [run for run in page if (run.close_time or began) >= horizon]
            await self.check([run for run in page if (run.close_time or began) < horizon])
        # A run that has only just closed is not missing yet.
        if len(await self._repo.catalog.get({r.key.digest for r in very_recent})) < len(
            very_recent
        ):
            await asyncio.sleep(_SECONDS_FOR_A_LIVE_PIPELINE)
        await self.check(very_recent)
        token = await self.check_running(b"", RateLimiter(0))
        while token:
            token = await self.check_running(token, RateLimiter(0))
        if self._sink:
            for end, listed_at in windows:
                await scan.account_for(EPOCH, end, listed_at)
            checkpoint = scan.checkpoint
            checkpoint.scanned_until = checkpoint.settled_until = began - SETTLING_TIME
            checkpoint.unsettled_runs = 0
            await scan.save()
        self.findings.not_covered = await self._lister.count_not_covered()
        self.findings.gaps = list(self._lister.unlisted)
        return self.findings
