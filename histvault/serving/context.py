"""What every served interface needs: the open archive, the authenticator and the intake."""

import asyncio
from collections.abc import AsyncIterator, Collection
from contextlib import AsyncExitStack, asynccontextmanager
from typing import TYPE_CHECKING

from histvault.analytics import reports
from histvault.errors import CatalogLost, HistvaultError, needs_extra
from histvault.retrieval.archive import Archive
from histvault.runtime.tasks import cancel_all, run_until_first_ends
from histvault.serving.auth import Authenticator, Caller
from histvault.serving.intake import Intake
from histvault.serving.sessions import Sessions
from histvault.settings import Settings
from histvault.storage.opening import keep_open
from histvault.storage.repository import Repository
from histvault.temporal.connection import Connection

if TYPE_CHECKING:
    from histvault.analytics.answer import Answer


class ServerContext:
    """What all interfaces of one server share."""

    def __init__(self, settings: Settings, connection: Connection) -> None:
        self.settings, self.connection = settings, connection
        self.authenticator = Authenticator(settings)
        self.sessions = Sessions(self.authenticator)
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
        archive = self.archive_for(caller)
        allowed = archive.narrow("report", namespaces, report=asked.name)
        with needs_extra("analytics"):
            from histvault.analytics.sql import Tables
        return await reports.answer(Tables(archive.repo), asked, allowed, trend=trend)

    @property
    def is_ready(self) -> bool:
        return self._open is not None

    @asynccontextmanager
    async def opening(self) -> AsyncIterator[None]:
        """Raises if the archive cannot be opened at first. Later, it outlasts a rebuild."""
        await self.authenticator.start()
        keeping_open = asyncio.create_task(
            keep_open(self.settings, "read", self._serve, self._opened.is_set, self._on_close)
        )
        try:
            await run_until_first_ends(asyncio.shield(keeping_open), self._opened.wait())
            yield
        finally:
            await cancel_all([keeping_open])

    async def _serve(self, repo: Repository) -> None:
        async with AsyncExitStack() as resources:
            self._open = Archive(repo, confined=True), Intake(repo, self.connection, resources)
            self._opened.set()
            try:
                await asyncio.Future()
            finally:
                self._open = None

    def _on_close(self, error: HistvaultError) -> None:
        self._closed_because = str(error)
