"""Starting and stopping the commands that talk to Temporal."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from datetime import datetime
from typing import TYPE_CHECKING, NamedTuple

from histvault.cli.options import EXIT_BAD_INPUT, EXIT_FAILED, Invocation
from histvault.cli.output import progress
from histvault.consumers.archiver import Archiver
from histvault.consumers.sink import DirectSink
from histvault.errors import BadInput, HistvaultError, needs_extra
from histvault.runtime.health import Health, serve_health
from histvault.runtime.logs import log
from histvault.runtime.retries import JOB_RETRY_SECONDS, retry_budget
from histvault.runtime.tasks import run_all, stop_on_signals
from histvault.storage.opening import keep_open
from histvault.storage.repository import Repository
from histvault.storage.upkeep.sealing import seal_new_packs
from histvault.temporal.client import Temporal

if TYPE_CHECKING:
    from histvault.analytics.run_log import RunLog


class Job(NamedTuple):
    """An archiver in this process, with the sink that feeds it."""

    repo: Repository
    archiver: Archiver
    sink: DirectSink


@asynccontextmanager
async def archiving_job(
    repo: Repository, temporal: Temporal, redo_before: datetime | None = None
) -> AsyncIterator[Job]:
    """An archiver in this process, with a progress display."""
    stop_on_signals()
    with progress("runs") as advance, retry_budget(JOB_RETRY_SECONDS):
        archiver = Archiver(repo, temporal, redo_before, advance)
        async with DirectSink(archiver) as sink:
            yield Job(repo, archiver, sink)
        await repo.catalog.refresh()
        if repo.is_writable:
            await seal_new_packs(repo)


def run_logs(repo: Repository) -> "list[RunLog]":
    if not (enabled := [entry for entry in repo.settings.run_logs if entry.enabled]):
        return []
    with needs_extra("runlog"):
        from histvault.analytics.run_log import RunLog
    return [RunLog(entry, repo) for entry in enabled]


Serve = Callable[[Repository, Health], Awaitable[None]]


async def until_stopped(call: Invocation, work: Callable[[], Awaitable[None]]) -> int:
    """Runs a service, which logs JSON and ends well on a signal."""
    call.prepare_for_work(json_logs=True)
    stop_on_signals()
    try:
        await work()
    except asyncio.CancelledError:
        log.info("stopped")
    except HistvaultError as error:
        log.error(str(error))
        return EXIT_BAD_INPUT if isinstance(error, BadInput) else EXIT_FAILED
    return 0


async def run_service(
    call: Invocation, prepare: Callable[[Temporal], Awaitable[Serve]], *, scans: bool
) -> int:
    """Fails at once on what is wrong at the start. After that, only a signal or a halt ends it."""

    async def work() -> None:
        with serve_health(call.settings.metrics_address) as health:
            async with Temporal(call.connection, call.settings) as temporal:
                serve = await prepare(temporal)

                async def serve_and_log(repo: Repository) -> None:
                    logs = run_logs(repo) if scans else []
                    await run_all(
                        [serve(repo, health), *(each.keep_writing(temporal) for each in logs)]
                    )

                await keep_open(
                    call.settings, "write", serve_and_log, lambda: health.started, health.paused
                )

    return await until_stopped(call, work)
