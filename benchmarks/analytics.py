"""Export against a plain converter, import against archiving, and reports against plain DuckDB."""

import asyncio
import sys
import time
from functools import partial
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq
import zstandard
from google.protobuf.json_format import MessageToDict
from temporalio.api.history.v1 import History

from benchmarks import archiving
from benchmarks.bench import Bench, median_ms, process
from benchmarks.clones import real_histories
from benchmarks.upkeep import large_archive
from dev.processes import HISTVAULT
from histvault.analytics.reports import REPORTS, ReportRequest, answer
from histvault.analytics.schemas import SCHEMAS
from histvault.analytics.sql import Tables
from histvault.storage.opening import open_repository
from histvault.storage.packs.listing import list_packs


def baseline_events_per_second(bench: Bench, histories: list[bytes]) -> float:
    """One table only, from histories that are in memory already."""
    began, rows = time.monotonic(), []
    for history in histories:
        for event in History.FromString(history).events:
            fields = MessageToDict(event)
            common = {name: fields.pop(name) for name in ("eventId", "eventTime", "eventType")}
            rows.append(common | {"attributes": msgspec.json.encode(fields)})
    pq.write_table(
        pa.Table.from_pylist(rows), bench.scratch / "baseline.parquet", compression="zstd"
    )
    return len(rows) / (time.monotonic() - began)


async def export(bench: Bench) -> None:
    histories = await real_histories(bench)
    events_per_run = sum(len(History.FromString(each).events) for each in histories) / len(
        histories
    )
    baseline, done = baseline_events_per_second(bench, histories), []
    for runs in bench.sizes:
        env = await large_archive(bench, "embedded", runs)
        async with open_repository(bench.settings(env)) as repo:
            done.append(bench.command(env, "export", str(repo.tables_path)))
    rates = [
        runs * events_per_run / each.seconds for runs, each in zip(bench.sizes, done, strict=True)
    ]
    rows = [
        [runs, round(rate), round(each.peak_mb)]
        for runs, rate, each in zip(bench.sizes, rates, done, strict=True)
    ]
    bench.table("Export of|events/s|MB", [["baseline", round(baseline), ""], *rows])
    bench.judge("Export / baseline", min(rates) / baseline, ">=", 2)
    bench.judge("Export memory at ten times", done[1].peak_mb / done[0].peak_mb, "<=", 1.25)


async def cloud_import(bench: Bench) -> None:
    """Packs are export files once decompressed, and joined they are one."""
    large, done = bench.sizes[0], []
    async with open_repository(
        bench.settings(await large_archive(bench, "embedded", large))
    ) as repo:
        packs = await list_packs(repo.stores.values())
        for share in (10, 1):
            path = bench.scratch / f"temporal-workflow-history/export/shop/{share}"
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as file:
                for ref in packs[::share]:
                    data = await ref.store.get(ref.name)
                    decompressor = zstandard.ZstdDecompressor()
                    file.write(decompressor.stream_reader(data, read_across_frames=True).read())
            done.append(bench.command(bench.fresh("embedded"), "import", str(path)))
    sizes = large // 10, large
    rows = [
        [runs, round(runs / each.seconds), round(each.peak_mb)]
        for runs, each in zip(sizes, done, strict=True)
    ]
    bench.table("Import of|runs/s|MB", rows)
    # Measured again now, since the machine's speed drifts.
    archiving_rate = await archiving.fastest_rate(bench, archiving.embedded)
    bench.judge("Import / archiving", large / done[1].seconds / archiving_rate, ">=", 5)
    bench.judge("Import memory at ten times", done[1].peak_mb / done[0].peak_mb, "<=", 1.25)


async def reports(bench: Bench) -> None:
    """Within a process, as the server answers, and as whole commands."""
    env = await large_archive(bench, "embedded", bench.sizes[1])
    settings, rows = bench.settings(env), list[list[Any]]()
    async with open_repository(settings) as repo:
        for name in REPORTS:
            # It exports the tables, which DuckDB reads too.
            await answer(Tables(repo), ReportRequest(name), None)
            statement, parameters = ReportRequest(name).statement()
            views = [
                f"CREATE VIEW {table} AS FROM '{repo.tables_path}/{table}/*/*/*.parquet';"
                for table in filter(statement.__contains__, SCHEMAS)
            ]
            plain = (
                f"import duckdb; duckdb.connect().execute({''.join(views)!r})"
                f".sql({statement!r}, params={parameters!r}).to_arrow_table()"
            )
            calls = (
                partial(asyncio.to_thread, exec, plain, {}),
                partial(answer, Tables(repo), ReportRequest(name), None),
                process({}, sys.executable, "-c", plain),
                process(env, *HISTVAULT, "report", name),
            )
            rows.append([name, *[await median_ms([call] * 5) for call in calls]])
    bench.table(
        "Report, in ms|DuckDB|histvault|DuckDB, as a command|histvault, as a command",
        [[name, *map(round, times)] for name, *times in rows],
    )
    for how, column in (("served", 1), ("as a command", 3)):
        worst = max(row[column + 1] / row[column] for row in rows)
        bench.judge(f"Worst report / plain DuckDB, {how}", worst, "<=", 2)


async def run(bench: Bench) -> None:
    bench.note("Export, import and reports")
    for part in (export, cloud_import, reports):
        await part(bench)
