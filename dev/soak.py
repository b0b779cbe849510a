"""Archives a steady stream of runs on the real servers while everything is killed in turn."""

import asyncio
import random
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import click
from temporalio.api.history.v1 import History
from temporalio.client import Client

from dev.processes import HISTVAULT, Service, clean_env, eventually, settings_in_this_process
from dev.samples import create_namespace, run_orders
from dev.stack import Stack
from dev.stack.server import Server
from histvault.retrieval.archive import Archive
from histvault.settings import Settings
from histvault.storage.catalogs.opensearch_client import OpenSearchClient
from histvault.storage.opening import open_repository
from histvault.storage.packs.histories import read_history

# Longer than the group's session timeout, so that the paused consumer is rebalanced away.
_PAUSE_SECONDS = 20


@dataclass
class Report:
    started: int = 0
    faults: Counter[str] = field(default_factory=Counter)
    lost: int = 0
    doubled: int = 0
    different: int = 0
    verify_exit_code: int = 0
    crashes: list[str] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return not (
            self.lost or self.doubled or self.different or self.verify_exit_code or self.crashes
        )


class Soak:
    def __init__(self, stack: Stack, name: str, logs: Path, seed: int = 1) -> None:
        self._stack, self._name, self._logs = stack, name, logs
        self._chance = random.Random(seed)
        # Compaction runs all the time, so that it meets the faults too.
        self._env: Mapping[str, str] = stack.env(name) | {
            "HISTVAULT_COMPACT_PAUSE_SECONDS": "5",
            "HISTVAULT_FRESHNESS_SECONDS": "1",
        }
        self._services: dict[str, Service] = {}
        self.report = Report()
        self._faults: dict[str, Callable[[], Awaitable[None]]] = {
            "consumer killed": lambda: self._kill(self._a_consumer()),
            "producer killed": lambda: self._kill("producer"),
            "consumer paused through a rebalance": self._pause_consumer,
            "Kafka killed": lambda: self._restart(stack.kafka),
            "MinIO killed": lambda: self._restart(stack.minio),
            "OpenSearch killed": lambda: self._restart(stack.opensearch),
            "index deleted": self._delete_index,
        }

    def _a_consumer(self) -> str:
        return self._chance.choice(["consumer-1", "consumer-2"])

    async def _start(self, role: str) -> None:
        arguments = ["produce", "-n", self._name] if role == "producer" else ["consume"]
        self._services[role] = Service(arguments, self._env, self._logs / f"{role}.log")
        await self._services[role].ready()

    async def _kill(self, role: str) -> None:
        self._services[role].kill()
        await self._start(role)

    async def _pause_consumer(self) -> None:
        process = self._services[self._a_consumer()].process
        process.send_signal(signal.SIGSTOP)
        await asyncio.sleep(_PAUSE_SECONDS)
        process.send_signal(signal.SIGCONT)

    async def _restart(self, server: Server) -> None:
        def restart() -> None:
            server.stop(grace_seconds=0)
            time.sleep(2)
            server.start()
            server.wait_until_ready()

        await asyncio.to_thread(restart)

    async def _delete_index(self) -> None:
        client = OpenSearchClient(self._stack.opensearch.url, Settings())
        await client.request("DELETE", f"/{self._name}-records-*")
        await client.close()
        await asyncio.sleep(2)
        if await self._command("rebuild"):
            self.report.crashes.append("rebuild")

    async def _command(self, *arguments: str) -> int:
        with (self._logs / "commands.log").open("ab") as log:
            command, env = [*HISTVAULT, *arguments], clean_env(self._env)
            return await asyncio.to_thread(
                subprocess.call, command, env=env, stdout=log, stderr=log
            )

    async def _inject(self, count: int) -> None:
        for number in range(count):
            await asyncio.sleep(self._chance.uniform(1, 4))
            name = list(self._faults)[number % len(self._faults)]
            await self._faults[name]()
            self.report.faults[name] += 1
            for role, service in self._services.items():
                if service.process.poll() is not None:
                    self.report.crashes.append(f"{role} ended by itself after: {name}")
                    await self._start(role)

    async def run(self, runs: int, faults: int) -> Report:
        client = await create_namespace(self._stack.temporal.address, self._name)
        started: list[tuple[str, str]] = []
        try:
            for role in ("producer", "consumer-1", "consumer-2"):
                await self._start(role)
            started += await run_orders(client, range(10))
            await eventually(lambda: self._archived(10))
            injecting = asyncio.create_task(self._inject(faults))
            # Runs keep closing for as long as there are faults, however fast the machine is.
            while len(started) < runs or not injecting.done():
                if len(started) >= runs * (self.report.faults.total() + 1) / faults:
                    await asyncio.sleep(1)
                    more = 5
                else:
                    more = 50
                started += await run_orders(client, range(len(started), len(started) + more))
            await injecting
            self.report.started = len(started)
            try:
                await eventually(lambda: self._archived(len(started)), seconds=300, pause=1)
            except TimeoutError:
                print("Gave up waiting for the last runs", file=sys.stderr)
            await self._compare(client, started)
            self.report.verify_exit_code = await self._command("verify")
        finally:
            for service in self._services.values():
                service.kill()
        return self.report

    async def _archived(self, count: int) -> bool:
        with settings_in_this_process(self._env) as settings:
            async with open_repository(settings) as repo:
                return (await Archive(repo).count()).count >= count

    async def _compare(self, client: Client, started: list[tuple[str, str]]) -> None:
        """Against the starter's own list, and the histories that Temporal's SDK fetches."""
        found = Counter[tuple[str, str]]()
        with settings_in_this_process(self._env) as settings:
            async with open_repository(settings) as repo:
                archive = Archive(repo)
                async for records in archive.pages():
                    for record in records:
                        found[record.workflow_id, record.run_id] += 1
                        handle = client.get_workflow_handle(
                            record.workflow_id, run_id=record.run_id
                        )
                        live = (await handle.fetch_history()).events
                        stored = History.FromString(await read_history(repo, record)).events
                        self.report.different += list(live) != list(stored)
        self.report.lost = (Counter(started) - found).total()
        self.report.doubled = (found - Counter(started)).total()


@click.command()
@click.option("--runs", default=10_000)
@click.option("--faults", default=56)
@click.option("--seed", default=1)
def main(runs: int, faults: int, seed: int) -> None:
    stack, logs, began = Stack(Path(".soak/stack")), Path(".soak/logs"), time.monotonic()
    stack.clean()
    shutil.rmtree(logs, ignore_errors=True)
    logs.mkdir(parents=True)
    try:
        stack.up()
        report = asyncio.run(Soak(stack, "soak", logs, seed).run(runs, faults))
    finally:
        stack.clean()
    for name, count in report.faults.items():
        print(f"{count:>6}  {name}")
    print(
        f"{report.started:,} runs and {report.faults.total()} faults in "
        f"{(time.monotonic() - began) / 60:.0f} min: {report.lost} lost, {report.doubled} doubled, "
        f"{report.different} different; verify exited with {report.verify_exit_code}"
    )
    for crash in report.crashes:
        print(crash)
    sys.exit(0 if report.passed else f"The soak failed. Its logs are in {logs}.")


if __name__ == "__main__":
    main()
