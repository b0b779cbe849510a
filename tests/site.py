"""One archive under test, reached through the command or in this process."""

import asyncio
import json
import os
import secrets
from contextlib import asynccontextmanager
from pathlib import Path
from unittest import mock

from dev.processes import Service, clean_env
from histvault.consumers.archiver import Archiver
from histvault.consumers.sink import DirectSink
from histvault.filters.tree import all_of
from histvault.model.record import State
from histvault.producers.producer import Producer
from histvault.runtime.retries import retry_budget
from histvault.settings import Settings, load_settings
from histvault.storage.catalogs.opensearch_client import OpenSearchClient
from histvault.storage.opening import open_repository
from histvault.storage.packs.histories import read_history
from histvault.storage.packs.listing import list_packs
from histvault.storage.stores import open_store
from histvault.storage.upkeep.sealing import seal_new_packs
from histvault.temporal.client import Temporal
from histvault.temporal.connection import load_connection
from tests.forking import run_command


class Site:
    def __init__(self, stack, folder, env):
        self.stack, self.folder, self.env = stack, folder, env

    @classmethod
    def embedded(cls, stack, folder):
        env = {
            "TEMPORAL_ADDRESS": stack.temporal.address,
            "HISTVAULT_DATA_DIR": str(folder / "data"),
        }
        return cls(stack, folder, env)

    @classmethod
    def cluster(cls, stack, folder):
        env = stack.env(f"test-{secrets.token_hex(4)}")
        return cls(
            stack,
            folder,
            env | {"HISTVAULT_DATA_DIR": str(folder / "data"), "HISTVAULT_FRESHNESS_SECONDS": "1"},
        )

    @property
    def is_cluster(self):
        return "HISTVAULT_CATALOG" in self.env

    def configure(self, toml):
        (self.folder / "config.toml").write_text(toml)
        self.env["HISTVAULT_CONFIG"] = str(self.folder / "config.toml")

    async def run(self, *arguments, code=0, env=None, stdin=b"", clock=None):
        """`clock` is how far the command's clock is ahead."""
        done = await asyncio.to_thread(
            run_command, list(map(str, arguments)), clean_env(self.env | (env or {})), stdin, clock
        )
        done.out, done.err = done.stdout.decode(errors="replace"), done.stderr.decode()
        assert "Traceback" not in done.err, done.err
        assert code in (None, done.returncode), done.out[-2000:] + done.err
        return done

    async def json(self, *arguments, **options):
        return json.loads((await self.run(*arguments, "-o", "json", **options)).out)

    def service(self, *arguments, **env):
        return Service(list(arguments), self.env | env, self.folder / f"{secrets.token_hex(4)}.log")

    @asynccontextmanager
    async def serving(self, *arguments, **env):
        """`histvault serve`, with its `http` and `grpc` addresses as attributes."""
        with self.service("serve", "--http-port=0", "--grpc-port=0", *arguments, **env) as server:
            yield await server.listening()

    def environment(self):
        return mock.patch.dict(os.environ, clean_env(self.env), clear=True)

    @asynccontextmanager
    async def repo(self, purpose="write", **settings):
        with self.environment():
            async with open_repository(load_settings(**settings), purpose) as repo:
                yield repo

    @asynccontextmanager
    async def archiver(self, address=None, redo_before=None, **settings):
        """An archiver with its repo and Temporal client as attributes."""
        async with (
            self.repo(**settings) as repo,
            Temporal(load_connection(address=address), repo.settings) as temporal,
        ):
            archiver = Archiver(repo, temporal, redo_before)
            archiver.repo, archiver.temporal = repo, temporal
            with retry_budget(30):
                yield archiver
            await repo.catalog.refresh()

    async def archive(self, namespace, address=None, **settings):
        """What `histvault archive` does, without the cost of a process."""
        async with self.archiver(address, **settings) as archiver, DirectSink(archiver) as sink:
            assert not await Producer(archiver.repo, archiver.temporal, sink, [namespace]).once()
            await seal_new_packs(archiver.repo)
        return archiver.outcomes

    async def records(self):
        """In every state."""
        async with self.repo("read") as repo:
            await repo.catalog.refresh()
            return [record async for page in repo.catalog.scan(all_of()) for record in page]

    async def histories(self):
        """Of every archived run, by key."""
        records = [record for record in await self.records() if record.state is State.ARCHIVED]
        async with self.repo("read") as repo:
            return {record.key: await read_history(repo, record) for record in records}

    async def packs(self):
        async with self.repo("read") as repo:
            return await list_packs(repo.stores.values())

    async def store(self):
        with self.environment():
            settings = load_settings()
            return open_store(settings.store_locations["default"], settings)

    def beside(self, name, **env):
        """Another installation on this machine, with its own data folder."""
        own = {
            "TEMPORAL_ADDRESS": self.stack.temporal.address,
            "HISTVAULT_DATA_DIR": str(self.folder / name / "data"),
        }
        credentials = {name: value for name, value in self.env.items() if name.startswith("AWS_")}
        (self.folder / name).mkdir(exist_ok=True)
        return Site(self.stack, self.folder / name, credentials | own | env)

    async def opensearch(self, method, path, body=None, **params):
        client = OpenSearchClient(self.stack.opensearch.url, Settings())
        try:
            return await client.request(
                method, f"/{self.env['HISTVAULT_INDEX']}{path}", body, **params
            )
        finally:
            await client.close()

    async def drop_catalog(self):
        if self.is_cluster:
            await self.opensearch("DELETE", "-*")
        for path in Path(self.folder / "data").glob("catalog.sqlite*"):
            path.unlink()
