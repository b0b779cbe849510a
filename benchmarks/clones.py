"""Large archives, made of real histories under new ids and close times."""

import asyncio
import random
import uuid
from datetime import datetime, timedelta

from temporalio.api.history.v1 import History

from benchmarks.archiving import each_run
from benchmarks.bench import Bench
from histvault.model.close_event import CloseEvent
from histvault.model.runs import Namespace
from histvault.model.times import now
from histvault.storage import layout
from histvault.storage.packs.builder import PackBuilder
from histvault.storage.packs.format import Entry
from histvault.storage.stores import open_store

RUNS_PER_PACK = 500
RUNS_PER_DAY = 10_000


async def real_histories(bench: Bench) -> list[bytes]:
    async def keep(run: CloseEvent) -> None:
        bench.histories.append(await temporal.history(run.key))

    if not bench.histories:
        async with bench.temporal(bench.settings(bench.fresh("embedded"))) as temporal:
            await each_run(temporal, bench.namespace, keep)
    return bench.histories


def first_day(runs: int) -> datetime:
    midnight = now().replace(hour=0, minute=0, second=0, microsecond=0)
    return midnight - timedelta(days=runs // RUNS_PER_DAY + 1)


async def fill_store(bench: Bench, env: dict[str, str], runs: int, namespaces: int = 1) -> None:
    """Writes packs of the size that archiving writes, and no catalog."""
    settings = bench.settings(env)
    store = open_store(settings.store_locations["default"], settings)
    await store.create()
    originals = [History.FromString(history) for history in await real_histories(bench)]
    chance, putting = random.Random(1), None
    first_close = first_day(runs)
    per_pack = min(RUNS_PER_PACK, runs // namespaces)
    for start in range(0, runs, per_pack):
        name = "shop" if namespaces == 1 else f"shop-{start // per_pack % namespaces}"
        builder = PackBuilder(Namespace(name))
        for number in range(start, min(runs, start + per_pack)):
            closed = first_close + timedelta(days=number / RUNS_PER_DAY)
            history = originals[number % len(originals)]
            history.events[-1].event_time.FromDatetime(closed)
            history.events[0].event_time.FromDatetime(
                closed - timedelta(seconds=chance.random() * 9)
            )
            run_id = str(uuid.UUID(int=chance.getrandbits(128)))
            started = history.events[0].workflow_execution_started_event_attributes
            started.workflow_id, started.original_execution_run_id = f"order-{number}", run_id
            started.first_execution_run_id = run_id
            entry = Entry(
                workflow_id=f"order-{number}", run_id=run_id, close_time=closed, archived_at=closed
            )
            builder.add(entry, history.SerializeToString())
        if putting:
            await putting
        pack = layout.new_pack_name(layout.Day(name, closed.date()))
        putting = asyncio.create_task(store.put(pack, builder.finish()[1]))
    if putting:
        await putting
