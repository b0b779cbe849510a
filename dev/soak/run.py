"""One soak: the workload, the deletions beside it, and the comparison at its end."""

import asyncio
import itertools
import json
import random
import sys
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from temporalio.api.history.v1 import History
from temporalio.client import Client

from dev.processes import eventually, settings_in_this_process
from dev.proxy import temporal_proxy
from dev.samples import create_namespace, run_orders
from dev.soak.faults import ALWAYS_FAILING, Cluster
from dev.stack import Stack
from histvault.model.record import Record
from histvault.retrieval.archive import Archive
from histvault.runtime.tasks import read_ahead, run_all
from histvault.storage.opening import open_repository
from histvault.storage.packs.histories import with_histories

Run = tuple[str, str]
_AT_ONCE, _STEP = 16, 100
# Of each so many runs, ten are whole orders. The rest are ended at once, which is far quicker.
_RUNS_PER_TEN_ORDERS = 1000
_SECONDS_TO_CATCH_UP = 900


@dataclass
class Report:
    started: int = 0
    faults: Counter[str] = field(default_factory=Counter)
    erased: int = 0
    held: int = 0
    lost: int = 0
    doubled: int = 0
    different: int = 0
    failures: list[str] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return not (self.lost or self.doubled or self.different or self.failures)


class Soak:
    def __init__(self, stack: Stack, name: str, folder: Path, seed: int = 1) -> None:
        self._cluster, self._chance = Cluster(stack, name, folder, seed), random.Random(seed)
        self._statement = folder / "statement.json"
        self.report = Report(failures=self._cluster.crashes)
        self._started: list[Run] = []
        # An erasure that a fault has interrupted may or may not have taken effect.
        self._erased, self._maybe_erased = set[Run](), set[Run]()

    async def run(self, runs: int, faults: int) -> Report:
        cluster = self._cluster
        client = await create_namespace(cluster.stack.temporal.address, cluster.name)
        async with temporal_proxy(cluster.stack.temporal.address, cluster.intercept) as address:
            try:
                await cluster.start(address)
                await self._quick_run(client, ALWAYS_FAILING)
                self._started += await run_orders(client, range(10))
                await eventually(self._all_archived, _SECONDS_TO_CATCH_UP)
                injecting = asyncio.create_task(self._inject(faults))
                await run_all(
                    [injecting, self._close_runs(client, runs, faults), self._delete(injecting)]
                )
                self.report.started = len(self._started)
                with suppress(TimeoutError):
                    await eventually(self._all_archived, _SECONDS_TO_CATCH_UP, pause=2)
                cluster.stop()
                await self._compare(client)
                await self._verify()
            finally:
                cluster.stop()
        return self.report

    async def _quick_run(self, client: Client, workflow_id: str) -> Run:
        handle = await client.start_workflow("Quick", workflow_id, id=workflow_id, task_queue="no")
        await handle.terminate(reason="done")
        return workflow_id, handle.result_run_id or ""

    async def _close_runs(self, client: Client, runs: int, faults: int) -> None:
        """For as long as there are faults, however fast the machine is."""
        started = self._started
        while len(started) < runs or self.report.faults.total() < faults:
            is_ahead = len(started) >= runs * (self.report.faults.total() + 1) / faults
            await asyncio.sleep(is_ahead)
            numbers = range(len(started), len(started) + (5 if is_ahead else _STEP))
            names = (f"quick-{number}" for number in numbers)
            closing = read_ahead(names, lambda name: self._quick_run(client, name), _AT_ONCE)
            started += [run async for _, run in closing]
            if any(number % _RUNS_PER_TEN_ORDERS == 0 for number in numbers):
                started += await run_orders(client, range(len(started), len(started) + 10))

    async def _inject(self, count: int) -> None:
        cluster, kinds = self._cluster, itertools.cycle(self._cluster.faults.items())
        for number, (name, fault) in enumerate(itertools.islice(kinds, count), 1):
            await asyncio.sleep(self._chance.uniform(0.5, 2))
            await fault()
            self.report.faults[name] += 1
            print(f"{number}: {name}, at {len(self._started):,} runs", file=sys.stderr, flush=True)
            await cluster.restart_ended(name)
            is_due = number >= count // 2 and not self._statement.exists()
            if is_due and not (attested := await cluster.command("attest")).returncode:
                self._statement.write_bytes(attested.stdout)

    async def _delete(self, injecting: asyncio.Task[None]) -> None:
        """In turn, it erases a run, and holds another and tries to erase that."""
        command, namespace = self._cluster.command, ("-n", self._cluster.name)
        for number in itertools.count():
            run = self._chance.choice(
                [r for r in self._started[:-2] if r not in self._maybe_erased]
            )
            which = *namespace, "-w", run[0], "-r", run[1]
            hold = "hold", "add", f"case-{number}", *which, "--reason=soak"
            if number % 2 == 0:
                self._maybe_erased.add(run)
                if not (await command("erase", "--yes", *which)).returncode:
                    self._erased.add(run)
            elif not (await command(*hold)).returncode:
                self.report.held += 1
                if not (await command("erase", "--yes", *which)).returncode:
                    self.report.failures.append(f"erasing the held {run[0]} exited with 0")
            if (await asyncio.wait([injecting], timeout=min(number * 5, 40)))[0]:
                return

    async def _all_archived(self) -> bool:
        with settings_in_this_process(self._cluster.env) as settings:
            async with open_repository(settings) as repo:
                runs = (await Archive(repo).status())[0].runs
        return sum(runs[state] for state in runs if state in ("ARCHIVED", "ERASED")) >= len(
            self._started
        )

    async def _compare(self, client: Client) -> None:
        """Against the starter's own list, and the histories that Temporal's SDK fetches."""
        found = Counter[Run]()

        async def differs(pair: tuple[Record, bytes]) -> bool:
            handle = client.get_workflow_handle(pair[0].workflow_id, run_id=pair[0].run_id)
            live = (await handle.fetch_history()).events
            return list(live) != list(History.FromString(pair[1]).events)

        with settings_in_this_process(self._cluster.env) as settings:
            async with open_repository(settings) as repo:
                async for records in Archive(repo).pages():
                    found.update((record.workflow_id, record.run_id) for record in records)
                    stored = [each async for each in with_histories(repo, records)]
                    async for _, is_different in read_ahead(stored, differs, _AT_ONCE):
                        self.report.different += is_different
        missing = (Counter(self._started) - found).keys()
        self.report.lost = len(missing - self._maybe_erased)
        self.report.erased = len(missing & self._maybe_erased)
        self.report.doubled = (found - Counter(self._started)).total()
        self.report.failures += [f"{name} is back" for name, _ in self._erased & found.keys()]

    async def _verify(self) -> None:
        cluster, against = self._cluster, ("verify", "--against", str(self._statement))
        of_copy = {"HISTVAULT_STORE": str(cluster.copy), "HISTVAULT_CATALOG": f"{cluster.copy}.db"}
        for arguments, env in (
            (("compact", "--yes"), {}),
            (against, {}),
            (("copy", "--to", str(cluster.copy)), {}),
            (("rebuild",), of_copy),
            (against, of_copy),
        ):
            if (await cluster.command(*arguments, **env)).returncode:
                self.report.failures.append(f"{arguments[0]} failed{' on the copy' * bool(env)}")
        counted = await cluster.command("count", "-o", "json", **of_copy)
        if (
            json.loads(counted.stdout or "{}").get("count")
            != len(self._started) - self.report.erased
        ):
            self.report.failures.append("the copy has another number of runs")
        query = f"WorkflowId = '{ALWAYS_FAILING}' AND ArchivalState != 'ARCHIVED'"
        if ALWAYS_FAILING.encode() not in (await cluster.command("list", "-q", query)).stdout:
            self.report.failures.append("the run that always fails has no record")
