"""All the ways of finding runs, put together for a set of namespaces."""

import asyncio
from collections.abc import Awaitable, Callable

import msgspec

from histvault.consumers.archiver import Archiver
from histvault.consumers.sink import DirectSink, Sink, deliver
from histvault.errors import BadInput, NotFound
from histvault.model.close_event import CloseEvent
from histvault.model.runs import RunKey, canonical_run_id
from histvault.producers.listing import Lister
from histvault.producers.reconcile import Findings, Reconciler
from histvault.producers.scan import Scan
from histvault.producers.sweep import keep_sweeping, revive, sweep
from histvault.retrieval.status import read_status
from histvault.runtime import metrics
from histvault.runtime.health import Health
from histvault.runtime.logs import log
from histvault.runtime.retries import FOREVER, retry_budget
from histvault.runtime.tasks import cancel_all, run_all
from histvault.settings import Settings
from histvault.storage.metadata import (
    Checkpoint,
    load_checkpoints,
    load_verification,
)
from histvault.storage.repository import Repository
from histvault.storage.upkeep.compaction import keep_compacting
from histvault.temporal.client import Temporal
from histvault.temporal.rpc import NamespaceError, Refused, RunGone

_NAMESPACE_INTERVAL_SECONDS = 30
_STATUS_INTERVAL_SECONDS = 15


async def chosen_namespaces(temporal: Temporal, settings: Settings) -> list[str]:
    """Raises, naming it, when one of them does not exist."""
    if settings.all_namespaces:
        try:
            return await temporal.namespace_names()
        except (NamespaceError, Refused) as error:
            raise BadInput(f"Cannot list namespaces, so name each with -n. {error}") from None
    names = list(dict.fromkeys(settings.namespaces)) or [temporal.default_namespace]
    await run_all(map(temporal.namespace, names))
    return names


class Producer:
    """The finder of closed runs in a set of namespaces."""

    def __init__(
        self, repo: Repository, temporal: Temporal, sink: Sink, namespaces: list[str]
    ) -> None:
        self._repo, self._temporal, self._sink = repo, temporal, sink
        self._namespaces = namespaces

    def lister(self, namespace: str, query: str = "") -> Lister:
        system_workflows = self._repo.settings.system_workflows
        return Lister(self._temporal, namespace, system_workflows=system_workflows, query=query)

    async def _resume(self, namespace: str) -> Scan:
        catalog = self._repo.catalog
        scan = Scan(
            self.lister(namespace),
            self._sink,
            self._repo,
            (await load_checkpoints(catalog, [namespace]))[namespace],
        )
        await scan.save()
        return scan

    async def once(self, query: str = "") -> list[NamespaceError]:
        """Returns the errors of namespaces that could not be scanned; the others were."""
        errors = []

        async def scan_one(namespace: str) -> None:
            try:
                if query.strip():
                    await Scan(self.lister(namespace, query), self._sink, None, Checkpoint()).once()
                    return
                scan = await self._resume(namespace)
                # What this very call lists needs no second look yet.
                scanned_before = scan.checkpoint.settled_until
                await scan.once()
                reconciler = Reconciler(self._repo, scan.lister, self._sink)
                await reconciler.step(scan, scanned_before, in_background=False)
            except NamespaceError as error:
                errors.append(error)

        if not query.strip():
            await sweep(self._repo.catalog, self._sink, self._namespaces)
        await run_all(map(scan_one, self._namespaces))
        return errors

    async def one_run(self, namespace: str, workflow_id: str, run_id: str | None) -> None:
        """Archive it now, whatever its delay or attempts. No run id means the latest run."""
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

    async def reconcile(self, *, mend: bool) -> list[Findings]:
        await self._repo.require_complete_catalog()
        sink = self._sink if mend else None
        findings = await run_all(
            Reconciler(self._repo, self.lister(name), sink).whole_pass()
            for name in self._namespaces
        )
        await self._repo.catalog.refresh()
        statuses = await read_status(self._repo.catalog, self._namespaces)
        lost = {status.namespace: status.lost for status in statuses}
        return [msgspec.structs.replace(each, lost=lost[each.namespace]) for each in findings]

    async def follow(self, health: Health) -> None:
        """Until cancelled."""
        health.started = True
        await run_all(
            [
                self._keep_following_namespaces(),
                keep_sweeping(self._repo.catalog, self._sink),
                self._keep_reporting(health),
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
                for name in set(self._namespaces) - following.keys():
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
                scan = await self._resume(namespace)
                await run_all(
                    [
                        scan.keep_tailing(),
                        scan.keep_backfilling(),
                        scan.keep_settling(),
                        scan.keep_forgetting(),
                        Reconciler(self._repo, scan.lister, self._sink).keep_reconciling(scan),
                    ]
                )
            except (NamespaceError, Refused) as error:
                log.error("cannot scan a namespace", namespace=namespace, cause=str(error))
                await asyncio.sleep(_NAMESPACE_INTERVAL_SECONDS)

    async def _keep_reporting(self, health: Health) -> None:
        await asyncio.sleep(1)
        while True:
            for status in await read_status(self._repo.catalog, self._namespaces):
                name = status.namespace
                for state, count in status.runs.items():
                    metrics.RUNS.labels(name, state).set(count)
                metrics.LOST_RUNS.labels(name).set(status.lost)
                if status.retention_seconds:
                    metrics.RETENTION.labels(name).set(status.retention_seconds)
                if (age := status.oldest_unarchived_age_seconds) is not None:
                    metrics.OLDEST_UNARCHIVED_AGE.labels(name).set(age)
            if verified := await load_verification(self._repo.catalog):
                metrics.VERIFY_PROBLEMS.set(verified.problems)
                metrics.VERIFY_TIME.set(verified.time.timestamp())
            health.progressed()
            await asyncio.sleep(_STATUS_INTERVAL_SECONDS)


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
        finally:
            log.info("stopped archiving", runs=dict(archiver.outcomes))

    return serve
