"""Starting and stopping the commands that talk to Temporal."""

import asyncio
import signal
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from datetime import datetime
from typing import TYPE_CHECKING, NamedTuple

from histvault.cli.options import EXIT_BAD_INPUT, EXIT_FAILED, Invocation
from histvault.cli.output import progress
from histvault.consumers.archiver import Archiver
from histvault.consumers.sink import DirectSink
from histvault.errors import BadInput, CatalogLost, HistvaultError, Outage, needs_extra
from histvault.runtime.health import Health, serve_health
from histvault.runtime.logs import log
from histvault.runtime.retries import JOB_RETRY_SECONDS, retry_budget
from histvault.runtime.tasks import run_all
from histvault.storage.repository import Repository, open_repository
from histvault.temporal.client import Temporal

if TYPE_CHECKING:
    from histvault.analytics.run_log import RunLog

_REOPEN_PAUSE_SECONDS = 2


def stop_on_signals() -> None:
    """SIGTERM and SIGINT cancel the command, which lets it drain."""
    task = asyncio.current_task()
    assert task
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)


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

                def beside(repo: Repository) -> list[Awaitable[None]]:
                    return [
                        each.keep_writing(temporal) for each in (run_logs(repo) if scans else [])
                    ]

                await _serve_through_rebuilds(call, await prepare(temporal), health, beside)

    return await until_stopped(call, work)


async def _serve_through_rebuilds(
    call: Invocation,
    serve: Serve,
    health: Health,
    beside: Callable[[Repository], list[Awaitable[None]]],
) -> None:
    has_started, last_cause = False, ""
    while True:
        try:
            async with open_repository(call.settings, "write") as repo:
                log.info(
                    "opened the archive",
                    store=repo.stores["default"].location,
                    catalog=repo.catalog.location,
                )
                await run_all([serve(repo, health), *beside(repo)])
        except (CatalogLost, Outage) as error:
            has_started |= health.started
            if not has_started:
                raise
            health.started = False
            if last_cause != (last_cause := str(error)):
                log.error("waiting until the archive can be opened again", cause=last_cause)
            await asyncio.sleep(_REOPEN_PAUSE_SECONDS)
