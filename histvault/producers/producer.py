"""All the ways of finding runs, put together for a set of namespaces."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from functools import partial

import msgspec

from histvault.consumers.archiver import Archiver
from histvault.consumers.sink import DirectSink, Sink, deliver
from histvault.errors import BadInput, HistvaultError, NamespaceError, NotFound
from histvault.model.close_event import CloseEvent
from histvault.model.runs import RunKey, canonical_run_id
from histvault.producers.gaps import is_same_gap, record_unlisted, trusted, unlisted_gaps
from histvault.producers.listing import Lister
from histvault.producers.reconcile import Findings, Reconciler
from histvault.producers.reporting import keep_reporting
from histvault.producers.scan import Scan
from histvault.producers.scope import chosen_namespaces
from histvault.producers.sweep import keep_sweeping, revive, sweep
from histvault.retrieval.status import read_status
from histvault.runtime.health import Health
from histvault.runtime.logs import log
from histvault.runtime.retries import FOREVER, retry_budget
from histvault.runtime.tasks import cancel_all, run_all
from histvault.settings import Settings
from histvault.storage.metadata import (
    Checkpoint,
    load_checkpoints,
)
from histvault.storage.namespaces import admit_by_name, admit_for_scanning
from histvault.storage.repository import Repository
from histvault.storage.upkeep.compaction import keep_compacting
from histvault.storage.upkeep.sealing import seal_new_packs
from histvault.temporal.client import Temporal
from histvault.temporal.rpc import Refused, RunGone

_NAMESPACE_INTERVAL_SECONDS = 30
_SECONDS_TO_SEAL = 5


class Producer:
    """The finder of closed runs in a set of namespaces."""

    def __init__(
        self, repo: Repository, temporal: Temporal, sink: Sink, namespaces: list[str]
    ) -> None:
        self._repo, self._temporal, self._sink = repo, temporal, sink
        self._namespaces = namespaces
        self._refused: set[str] = set()

    def lister(self, namespace: str, query: str = "") -> Lister:
        system_workflows = self._repo.settings.system_workflows
        return Lister(self._temporal, namespace, system_workflows=system_workflows, query=query)

    async def _admit_all(self, names: Iterable[str]) -> None:
        """One that fails here fails again in its scan, which reports it."""
        described = []

        async def describe(name: str) -> None:
            with suppress(NamespaceError):
                described.append(await self._temporal.namespace(name))

        await run_all(map(describe, names))
        await admit_for_scanning(self._repo, described)

    async def _resume(self, namespace: str) -> Scan:
        await admit_by_name(self._repo, self._temporal, namespace)
        checkpoint = (await load_checkpoints(self._repo.catalog, [namespace]))[namespace]
        checkpoint = await trusted(self._repo, namespace, checkpoint)
        lister = self.lister(namespace)
        lister.step_around(
            unlisted_gaps(self._repo, namespace), partial(record_unlisted, self._repo)
        )
        return Scan(lister, self._sink, self._repo, checkpoint)

    async def _for_each(self, work: Callable[[str], Awaitable[None]]) -> list[NamespaceError]:
        """Returns the errors of namespaces that could not be scanned; the others were."""
        errors = []

        async def attempt(namespace: str) -> None:
            try:
                await work(namespace)
            except NamespaceError as error:
                errors.append(error)

        await run_all(map(attempt, self._namespaces))
        return errors

    async def once(self, query: str = "") -> list[NamespaceError]:
        async def with_query(namespace: str) -> None:
            await admit_by_name(self._repo, self._temporal, namespace)
            await Scan(self.lister(namespace, query), self._sink, None, Checkpoint()).once()

        async def whole(namespace: str) -> None:
            scan = await self._resume(namespace)
            # What this very call lists needs no second look yet.
            scanned_before = scan.checkpoint.settled_until
            await scan.once()
            await Reconciler(self._repo, scan.lister, self._sink).step(
                scan, scanned_before, in_background=False
            )

        if query.strip():
            return await self._for_each(with_query)
        await self._admit_all(self._namespaces)
        await sweep(self._repo, self._temporal, self._sink, self._namespaces)
        return await self._for_each(whole)

    async def one_run(self, namespace: str, workflow_id: str, run_id: str | None) -> None:
        """Archive it now, whatever its delay or attempts. No run id means the latest run."""
        await admit_by_name(self._repo, self._temporal, namespace)
        key = RunKey(namespace, workflow_id, canonical_run_id(run_id) if run_id else "")
        try:
            run = await self._temporal.describe(key)
        except RunGone:
            # A mistyped id must not be recorded as a lost run.
            if not await self._repo.catalog.get([key.digest]):
                wanted = key if run_id else f"workflow {workflow_id!r} in namespace {namespace!r}"
                raise NotFound(f"Temporal has no {wanted}.") from None
            run = CloseEvent(*key)
        else:
            if run.status is None:
                raise BadInput(f"The {run.key} is still open. Only closed runs are archived.")
        await revive(self._repo.catalog, [run.key.digest])
        await deliver(self._sink, [msgspec.structs.replace(run, due=True, immediate=True)])

    async def reconcile(self, *, mend: bool) -> tuple[list[Findings], list[NamespaceError]]:
        repo, findings = self._repo, dict[str, Findings]()
        await repo.require_complete_catalog()

        async def check(namespace: str) -> None:
            scan = await self._resume(namespace)
            reconciler = Reconciler(repo, scan.lister, self._sink if mend else None)
            findings[namespace] = await reconciler.whole_pass(scan)

        if mend:
            await self._admit_all(self._namespaces)
        errors = await self._for_each(check)
        await repo.catalog.refresh()
        for status in await read_status(repo, findings):
            found = findings[status.namespace]
            # A dry run records none of those that it finds.
            new = [
                gap
                for gap in found.gaps
                if not any(is_same_gap(gap, known) for known in repo.summary.gaps)
            ]
            found.lost, found.gaps = status.lost, status.gaps + new
        return [findings[name] for name in self._namespaces if name in findings], errors

    async def follow(self, health: Health) -> None:
        """Until cancelled."""
        health.started = True
        await run_all(
            [
                self._keep_following_namespaces(),
                keep_sweeping(self._repo, self._temporal, self._sink),
                keep_reporting(self._repo, lambda: self._namespaces, self._refused, health),
                keep_compacting(self._repo),
            ]
        )

    async def _keep_following_namespaces(self) -> None:
        following: dict[str, asyncio.Task[None]] = {}
        try:
            while True:
                await cancel_all(
                    following.pop(name) for name in following.keys() - self._namespaces
                )
                await self._admit_all(new := set(self._namespaces) - following.keys())
                for name in new:
                    log.info("following a namespace", namespace=name)
                    following[name] = asyncio.create_task(self._follow(name))
                pause = asyncio.create_task(asyncio.sleep(_NAMESPACE_INTERVAL_SECONDS))
                ended, _ = await asyncio.wait(
                    [pause, *following.values()], return_when="FIRST_COMPLETED"
                )
                for task in ended:
                    task.result()
                if self._repo.settings.all_namespaces:
                    self._namespaces = await self._temporal.namespace_names()
        finally:
            await cancel_all(following.values())

    async def _follow(self, namespace: str) -> None:
        while True:
            try:
                await self._admit_all([namespace])
                scan = await self._resume(namespace)
                await scan.save()
                self._refused.discard(namespace)
                await run_all(
                    [
                        scan.keep_tailing(self._repo.settings.poll_seconds),
                        scan.keep_backfilling(self._repo.settings.poll_seconds),
                        scan.keep_settling(),
                        scan.keep_forgetting(),
                        Reconciler(self._repo, scan.lister, self._sink).keep_reconciling(scan),
                    ]
                )
            except (NamespaceError, Refused) as error:
                self._refused.add(namespace)
                log.error("cannot scan a namespace", namespace=namespace, cause=str(error))
                await asyncio.sleep(_NAMESPACE_INTERVAL_SECONDS)


async def embedded(
    temporal: Temporal, settings: Settings
) -> Callable[[Repository, Health], Awaitable[None]]:
    """The whole pipeline as one service, with no Kafka."""
    namespaces = await chosen_namespaces(temporal, settings)

    async def serve(repo: Repository, health: Health) -> None:
        archiver = Archiver(repo, temporal)
        try:
            with retry_budget(FOREVER):
                async with DirectSink(archiver) as sink:
                    await Producer(repo, temporal, sink, namespaces).follow(health)
        except asyncio.CancelledError:
            # What is left unsealed now waits for the next process.
            with suppress(HistvaultError, TimeoutError), retry_budget(0):
                await asyncio.wait_for(seal_new_packs(repo), _SECONDS_TO_SEAL)
            raise
        finally:
            log.info("stopped archiving", runs=dict(archiver.outcomes))

    return serve
