"""What the benchmarks share: servers, the workload, fresh archives, and the report."""

import asyncio
import os
import secrets
import shutil
import statistics
import subprocess
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import AbstractContextManager, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import psutil
from temporalio.client import Client
from temporalio.service import RPCError

from dev.processes import HISTVAULT, Service, clean_env, eventually, peak_memory_mb
from dev.samples import create_namespace, run_orders
from dev.stack import Stack
from histvault.cli.output import Table
from histvault.model.close_event import CloseEvent
from histvault.settings import Settings, load_settings
from histvault.storage.catalogs.opensearch_client import OpenSearchClient
from histvault.temporal.client import Temporal
from histvault.temporal.connection import Connection

Call = Callable[[], Awaitable[object]]
YEARS = timedelta(days=3650)
NO_LIMITS = {"HISTVAULT_MAX_RPS": "0", "HISTVAULT_MAX_VISIBILITY_RPS": "0"}


@dataclass
class Usage:
    seconds: float = 0
    cpu: dict[str, float] = field(default_factory=dict)

    @property
    def cpu_but_temporal(self) -> float:
        return sum(seconds for name, seconds in self.cpu.items() if name != "temporal")


class Finished(NamedTuple):
    seconds: float
    peak_mb: float


class Bench:
    def __init__(self, root: Path, runs: int, rounds: int, large: int) -> None:
        self.sizes = large // 10, large
        # By back end and size: the settings, and what rebuilding its catalog took.
        self.archives: dict[tuple[str, int], tuple[dict[str, str], Finished]] = {}
        self.stack, self.runs, self.rounds = Stack(root / "stack"), runs, rounds
        self.scratch = root.resolve() / "scratch"
        self.namespace = f"shop-{runs}"
        self.verdicts: list[tuple[str, str, str, str]] = []
        self.missed: list[str] = []
        # Archiving's runs per second by back end, which other targets are multiples of.
        self.archiving_rate: dict[str, float] = {}
        self.warmed_up: set[str] = set()
        # Only where their size is judged, since it takes long.
        self.merges_indexes = False
        # The workload's, once they have been fetched.
        self.histories: list[bytes] = []

    @contextmanager
    def servers(self) -> Iterator[None]:
        """Temporal's database is kept, because its runs are slow to make. All else is new."""
        self.stack.down(grace_seconds=0)
        for server in (self.stack.opensearch, self.stack.kafka, self.stack.minio):
            shutil.rmtree(server.folder, ignore_errors=True)
        shutil.rmtree(self.scratch, ignore_errors=True)
        self.scratch.mkdir(parents=True)
        try:
            self.stack.up()
            yield
        finally:
            self.stack.down()
            for folder in (self.scratch, self.stack.opensearch.work_dir, self.stack.minio.folder):
                shutil.rmtree(folder, ignore_errors=True)

    async def client(self, namespace: str) -> tuple[Client, int]:
        """A client of a namespace that lasts between benchmarks, and how many runs it has."""
        try:
            client = await create_namespace(self.stack.temporal.address, namespace, retention=YEARS)
        except RPCError:
            client = await Client.connect(self.stack.temporal.address, namespace=namespace)
        return client, await closed_runs(client)

    async def make_workload(self) -> None:
        client, existing = await self.client(self.namespace)
        if existing < self.runs:
            self.note(f"Running {self.runs - existing:,} workflows; later benchmarks reuse them")
            await run_orders(client, range(existing, self.runs))

            async def all_listed() -> bool:
                return await closed_runs(client) >= self.runs

            await eventually(all_listed)

    def fresh(self, backend: str) -> dict[str, str]:
        """The settings of a new, empty archive: "embedded" or "distributed"."""
        name = f"bench-{secrets.token_hex(4)}"
        servers = {"TEMPORAL_ADDRESS": self.stack.temporal.address}
        if backend == "distributed":
            servers = self.stack.env(name)
        return servers | NO_LIMITS | {"HISTVAULT_DATA_DIR": str(self.scratch / name)}

    def settings(self, env: dict[str, str]) -> Settings:
        clean = clean_env(env)
        os.environ.clear()
        os.environ.update(clean)
        return load_settings()

    def temporal(self, settings: Settings) -> Temporal:
        return Temporal(Connection(self.stack.temporal.address), settings)

    async def listed(self, namespace: str) -> list[CloseEvent]:
        async with self.temporal(Settings()) as temporal:
            return [run async for page, _ in temporal.list_runs(namespace, "") for run in page]

    def service(self, env: dict[str, str], *arguments: str) -> Service:
        return Service(list(arguments), env, self.scratch / f"{secrets.token_hex(4)}.log")

    def command(self, env: dict[str, str], *arguments: str) -> Finished:
        return run_program(env, *HISTVAULT, *arguments)

    @asynccontextmanager
    async def opensearch(self) -> AsyncIterator[OpenSearchClient]:
        client = OpenSearchClient(self.stack.opensearch.url, Settings())
        try:
            yield client
        finally:
            await client.close()

    async def catalog_bytes(self, settings: Settings) -> int:
        if not settings.catalog:
            # With its write-ahead log, if it has one still.
            file = Path(settings.catalog_location)
            return sum(each.stat().st_size for each in file.parent.glob(f"{file.name}*"))
        async with self.opensearch() as client:
            await client.request("POST", f"/{settings.index}/_flush")
            stats = await client.request("GET", f"/{settings.index}/_stats/store")
        return int(stats["_all"]["primaries"]["store"]["size_in_bytes"])

    async def merge_index(self, settings: Settings) -> None:
        """Until it holds no replaced record. OpenSearch keeps those for half a minute or so."""
        async with self.opensearch() as client:

            async def is_merged() -> bool:
                await client.request("POST", f"/{settings.index}/_forcemerge", max_num_segments="1")
                await client.request("POST", f"/{settings.index}/_refresh")
                await client.request("POST", f"/{settings.index}/_flush", force="true")
                stats = await client.request("GET", f"/{settings.index}/_stats/docs")
                return not stats["_all"]["primaries"]["docs"]["deleted"]

            await eventually(is_merged, seconds=180, pause=3)

    async def drop_index(self, settings: Settings) -> None:
        async with self.opensearch() as client:
            await client.request("DELETE", f"/{settings.index}*")

    def empty_minio(self, *, scans: bool = True) -> None:
        self.archives = {key: made for key, made in self.archives.items() if key[0] == "embedded"}
        minio = self.stack.minio
        minio.scans = scans
        minio.stop(grace_seconds=0)
        shutil.rmtree(minio.folder / "data")
        minio.start()
        minio.wait_until_ready()

    def usage(self, *services: Service, without: str = "") -> AbstractContextManager[Usage]:
        """Of this process, these services and the servers."""
        own = [os.getpid(), *(each.process.pid for each in services)]
        return measured(*(("histvault", pid) for pid in own), *pids_of(self.stack, without))

    @contextmanager
    def more_servers(self, without: str = "") -> Iterator[Stack]:
        stack = Stack(self.scratch / secrets.token_hex(4))
        stack.servers = [s for s in stack.servers if s.name not in without.split()]
        try:
            stack.up()
            yield stack
        finally:
            stack.clean()

    def note(self, text: str) -> None:
        print(f"\n{text}", flush=True)

    def table(self, headings: str, rows: list[list[Any]]) -> None:
        Table(*headings.split("|")).add(rows)
        print(flush=True)

    def print_verdicts(self) -> None:
        self.table("|Target|Measured|", [list(verdict) for verdict in self.verdicts])
        self.verdicts.clear()

    def judge(
        self, what: str, measured: float, relation: str, target: float, unit: str = "x"
    ) -> None:
        met = measured >= target if relation == ">=" else measured <= target
        figures = (
            f"{relation} {target:g}{unit}",
            f"{round(measured, 2 if measured < 100 else 0):g}{unit}",
        )
        self.verdicts.append((what, *figures, "met" if met else "MISSED"))
        self.missed += [] if met else [what]


def pids_of(stack: Stack, without: str) -> list[tuple[str, int]]:
    servers = (each for each in stack.servers if each.name not in without.split())
    return [(each.name, each.process.pid) for each in servers if each.process]


@contextmanager
def measured(*pids: tuple[str, int]) -> Iterator[Usage]:
    """Wall time, and the CPU time of these processes by their names."""
    usage, began = Usage(), time.monotonic()
    before = [cpu_seconds(psutil.Process(pid)) for _, pid in pids]
    yield usage
    usage.seconds = time.monotonic() - began
    for (name, pid), start in zip(pids, before, strict=True):
        usage.cpu[name] = usage.cpu.get(name, 0) + cpu_seconds(psutil.Process(pid)) - start


def run_program(env: dict[str, str], *command: str, exit_code: int = 0) -> Finished:
    # As for an installed package, Python may keep its compiled files.
    variables = clean_env(env) | {"PYTHONDONTWRITEBYTECODE": ""}
    began, peak = time.monotonic(), 0.0
    child = subprocess.Popen(
        command, env=variables, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
    )
    while child.returncode is None:
        peak = max(peak, peak_memory_mb(child.pid))
        with suppress(subprocess.TimeoutExpired):
            _, errors = child.communicate(timeout=0.1)
    assert child.returncode == exit_code, (command, errors.decode())
    return Finished(time.monotonic() - began, peak)


def process(env: dict[str, str], *command: str, exit_code: int = 0) -> Call:
    return partial(asyncio.to_thread, run_program, env, *command, exit_code=exit_code)


async def median_ms(calls: Iterable[Call]) -> float:
    seconds = []
    for call in calls:
        began = time.perf_counter()
        await call()
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds) * 1000


async def closed_runs(client: Client) -> int:
    return (await client.count_workflows("CloseTime IS NOT NULL")).count


def cpu_seconds(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system
