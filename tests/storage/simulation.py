"""The real code on stores and a catalog in memory, stepped one call at a time.

Every store and catalog call stops before and after its effect. There the test lets it go on,
loses its reply, or never resumes it, which is a crash.
"""

import asyncio
import sqlite3
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path

from histvault.errors import CatalogLost, HistvaultError, NotFound, Outage
from histvault.model.close_event import CloseEvent
from histvault.model.runs import Namespace, Status
from histvault.runtime.retries import FOREVER, retry_budget, retry_outages
from histvault.settings import Settings
from histvault.storage.catalogs.sqlite import SqliteCatalog
from histvault.storage.catalogs.sqlite_query import add_functions
from histvault.storage.opening import bind
from histvault.storage.packs.indexing import Parsed
from histvault.storage.repository import Repository
from histvault.storage.stores.base import Listed, NameTaken, Store
from histvault.temporal.client import Description, Temporal
from histvault.temporal.rpc import RunGone


@dataclass
class World:
    stores: dict = field(default_factory=lambda: {"default": {}, "cold": {}, "copy": {}})
    database: sqlite3.Connection | None = None
    histories: dict = field(default_factory=dict)


class Process:
    def __init__(self, world, work, purpose, *, stepped=True):
        self.world, self.stepped = world, stepped
        self.waiting = []
        self.task = asyncio.ensure_future(self._run(work, purpose))

    async def _run(self, work, purpose):
        stores = {name: MemoryStore(self, name) for name in ("default", "cold")}
        repo = Repository(Settings(data_dir="/nonexistent"), MemoryCatalog(self), stores)
        repo.copy_target = MemoryStore(self, "copy")
        # A process that meets a lost or unfinished catalog ends, as the real ones do.
        with retry_budget(FOREVER), suppress(*([HistvaultError] if self.stepped else [])):
            await bind(repo, purpose)
            return await work(repo)

    async def call(self, effect):
        was_lost = False

        async def attempt():
            nonlocal was_lost
            await self._pause()
            result = effect()
            # A second loss in a row would sleep in real time.
            if await self._pause() and not was_lost:
                was_lost = True
                raise Outage("The network", "the reply was lost")
            return result

        return await retry_outages(attempt)

    async def _pause(self):
        if not self.stepped:
            return False
        self.waiting.append(asyncio.get_running_loop().create_future())
        return await self.waiting[-1]

    def step(self, *, lose_reply=False):
        if self.waiting and not (pause := self.waiting.pop(0)).done():
            pause.set_result(lose_reply)


class MemoryStore(Store):
    provider = "memory"

    def __init__(self, process, name):
        super().__init__(name)
        self._process, self._objects = process, process.world.stores[name]

    async def _run(self, operation, **_):
        try:
            return await self._process.call(operation)
        except KeyError as error:
            raise NotFound(str(error)) from None

    def _create(self):
        pass

    def _put(self, name, data):
        self._objects[name] = data

    def _put_new(self, name, data):
        if name in self._objects:
            raise NameTaken
        self._objects[name] = data

    def _fingerprint(self):
        return self.location

    def _get(self, name, start, length):
        return self._objects[name][start:][:length]

    def _list(self, prefix):
        names = sorted(name for name in self._objects if name.startswith(prefix))
        return iter([Listed(name, len(self._objects[name])) for name in names])

    def _delete(self, name):
        self._objects.pop(name, None)


class MemoryCatalog(SqliteCatalog):
    def __init__(self, process):
        super().__init__(Path("memory"))
        self._process, self._world, self._connection = process, process.world, None

    async def _run(self, work, **_):
        def effect():
            self._connection = self._connection or self._world.database
            if self._connection is None or self._connection is not self._world.database:
                raise CatalogLost("gone")
            self._inode = 1
            add_functions(self._connection)
            return work(self._connection)

        return await self._process.call(effect)

    async def scrub(self):
        await self._run(lambda _: None)

    def _exists(self):
        return self._world.database is not None

    def _make_file(self):
        self._world.database = self._world.database or sqlite3.connect(
            ":memory:", isolation_level=None
        )


class MemoryTemporal:
    def __init__(self, world):
        self._histories = world.histories

    async def namespace(self, name):
        return Namespace(name, "id", retention=timedelta(days=30))

    async def history(self, key):
        if key not in self._histories:
            raise RunGone("gone")
        return self._histories[key]

    async def description(self, key):
        history = await self.history(key)
        closed = Parsed(history).outline.last_event_time
        event = CloseEvent(*key, "MadeUp", Status.COMPLETED, closed, 2, len(history))
        return Description(event, b"")

    describe = Temporal.describe
