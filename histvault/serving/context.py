"""What every served interface needs: the open archive, the authenticator and the intake."""

import asyncio
from collections.abc import AsyncIterator, Collection
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import TYPE_CHECKING

from histvault.analytics import reports
from histvault.errors import CatalogLost, HistvaultError, Outage, needs_extra
from histvault.retrieval.archive import Archive
from histvault.runtime.logs import log
from histvault.runtime.tasks import cancel_all, run_until_first_ends
from histvault.serving.auth import Authenticator, Caller
from histvault.serving.intake import Intake
from histvault.settings import Settings
from histvault.storage.repository import open_repository
from histvault.temporal.connection import Connection

if TYPE_CHECKING:
    from histvault.analytics.sql import Answer

_WATCH_SECONDS = 2


class ServerContext:
    """What all interfaces of one server share."""

    def __init__(self, settings: Settings, connection: Connection) -> None:
        self.settings, self.connection = settings, connection
        self.authenticator = Authenticator(settings)
        self._opened = asyncio.Event()
        self._open: tuple[Archive, Intake] | None = None
        self._closed_because = "The archive is not open yet."

    def _current(self) -> tuple[Archive, Intake]:
        if not self._open:
            raise CatalogLost(self._closed_because)
        return self._open

    def archive_for(self, caller: Caller) -> Archive:
        return self._current()[0].seen_by(caller)

    @property
    def intake(self) -> Intake:
        return self._current()[1]

    async def report(
        self,
        caller: Caller,
        asked: reports.ReportRequest,
        namespaces: Collection[str] | None,
        *,
        trend: bool = False,
    ) -> "Answer":
        allowed = caller.narrow("report", namespaces, report=asked.name)
        repo = self._current()[0].repo
        with needs_extra("analytics"):
            from histvault.analytics.sql import Tables
        return await reports.answer(Tables(repo), asked, allowed, trend=trend)

    @property
    def is_ready(self) -> bool:
        return self._open is not None

    @asynccontextmanager
    async def opening(self) -> AsyncIterator[None]:
        """Raises if the archive cannot be opened at first. Later, it outlasts a rebuild."""
        await self.authenticator.start()
        keeping_open = asyncio.create_task(self._keep_open())
        try:
            await run_until_first_ends(asyncio.shield(keeping_open), self._opened.wait())
            yield
        finally:
            await cancel_all([keeping_open])

    async def _keep_open(self) -> None:
        while True:
            try:
                await self._hold_until_replaced()
            except HistvaultError as error:
                if not self._opened.is_set():
                    raise
                if self._closed_because != str(error):
                    log.error("waiting until the archive can be opened again", cause=str(error))
                self._closed_because = str(error)
            await asyncio.sleep(_WATCH_SECONDS)

    async def _hold_until_replaced(self) -> None:
        async with open_repository(self.settings) as repo, AsyncExitStack() as resources:
            self._open = Archive(repo), Intake(repo, self.connection, resources)
            self._opened.set()
            try:
                while True:
                    await asyncio.sleep(_WATCH_SECONDS)
                    with suppress(Outage):
                        await repo.catalog.identity()
            finally:
                self._open = None
