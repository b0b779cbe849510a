"""What must not take much longer at ten times the archive: erasure, expiry and background work."""

import shutil
from collections import Counter
from datetime import timedelta
from functools import partial
from unittest import mock

from benchmarks.bench import Bench, Call, median_ms
from benchmarks.clones import RUNS_PER_DAY, fill_store, first_day
from benchmarks.upkeep import large_archive
from benchmarks.writing import configure
from histvault import Archive
from histvault.producers.reporting import UNFINISHED_STATES
from histvault.producers.sweep import has_due_runs
from histvault.retrieval.status import read_status
from histvault.runtime.audit import AuditLog
from histvault.storage.opening import open_repository
from histvault.storage.packs import reader
from histvault.storage.upkeep.compaction import background_pass
from histvault.storage.upkeep.expiry import Expiring, accept_rules
from histvault.storage.upkeep.expiry_plan import plan_expiry

# One for each way in which SQLite holds a field. None matches, so each meets every run.
RARE = (
    "HistoryLength > 1000",
    "FirstRunId = 'none'",
    "StartTime < '2000-01-01'",
    "SdkVersion = '0.1'",
    "ActivityType = 'None'",
    "FailureMessage CONTAINS 'no such failure'",
    "WorkflowId CONTAINS 'no-such'",
)


async def background_ms(bench: Bench, backend: str, runs: int) -> dict[str, float]:
    """Each job that a producer repeats, and that does not depend on Temporal alone."""
    async with open_repository(bench.settings(await large_archive(bench, backend, runs))) as repo:
        jobs: dict[str, Call] = {
            "A producer's report": partial(read_status, repo, ["shop"], UNFINISHED_STATES),
            "A look for due runs": partial(has_due_runs, repo.catalog),
        }
        times = {name: await median_ms([job] * 200) for name, job in jobs.items()}
    # It goes by packs, of which a compacted archive has one a day. Their size does not matter.
    days = runs // RUNS_PER_DAY
    await fill_store(bench, env := bench.fresh(backend), days, namespaces=days)
    bench.command(env, "rebuild")
    async with open_repository(bench.settings(env), "write") as repo:
        times["An upkeep pass"] = await median_ms([partial(background_pass, repo)] * 200)
    return times


async def histories_read_by_expiry(bench: Bench) -> int:
    """While a whole day expires."""
    env = bench.fresh("embedded")
    await fill_store(bench, env, runs := 2 * RUNS_PER_DAY)
    bench.command(env, "rebuild")
    day_after = first_day(runs) + timedelta(days=1)
    settings = bench.settings(configure(env, runs))
    async with open_repository(settings, "update") as repo:
        plan, audit = await plan_expiry(repo, None), AuditLog(settings)
        plan.days = Counter({day: n for day, n in plan.days.items() if day.date < day_after.date()})
        await accept_rules(repo, plan, audit)
        with mock.patch.object(reader, "_cut", wraps=reader._cut) as cutting:
            await (expiring := Expiring(repo, plan, audit)).run()
    assert expiring.runs == RUNS_PER_DAY
    return cutting.call_count


async def background(bench: Bench) -> None:
    bench.note("Background work, in ms")
    rows = []
    for backend in ("embedded", "distributed"):
        # The first turn warms OpenSearch up, which would otherwise flatter the larger size.
        *_, small, large = [await background_ms(bench, backend, runs) for runs in bench.sizes * 2]
        rows += [[backend, name, f"{small[name]:.2f}", f"{large[name]:.2f}"] for name in small]
        for name in small:
            growth = large[name] / small[name]
            bench.judge(f"{name} at ten times the size, {backend}", growth, "<=", 1.5)
    bench.table("||{:,}|{:,}".format(*bench.sizes), rows)


async def run(bench: Bench) -> None:
    await background(bench)
    bench.note("At two sizes, embedded")
    rows: dict[str, list[float]] = {}
    for runs in bench.sizes:
        shared = await large_archive(bench, "embedded", runs)
        async with open_repository(bench.settings(shared)) as repo:
            for query in RARE:
                ms = await median_ms([partial(Archive(repo).search, query)] * 3)
                rows.setdefault(f"{query}, ms", []).append(ms)
        env = bench.fresh("embedded")
        shutil.copytree(shared["HISTVAULT_DATA_DIR"], env["HISTVAULT_DATA_DIR"])
        env = configure(env, runs)
        erasures = [
            bench.command(env, "erase", "-y", "-n", "shop", "-w", f"order-{runs * n // 10}")
            for n in (3, 6, 9)
        ]
        rows.setdefault("erase, s", []).append(sorted(each.seconds for each in erasures)[1])
        expiry = bench.command(env, "expire", "--yes", "--accept-rules")
        rows.setdefault("expire a day, s", []).append(expiry.seconds)
        shutil.rmtree(env["HISTVAULT_DATA_DIR"])
    headings = "|{:,}|{:,}".format(*bench.sizes)
    bench.table(
        headings, [[name, *(f"{each:.2f}" for each in pair)] for name, pair in rows.items()]
    )
    bench.judge("erase at ten times the size", rows["erase, s"][1] / rows["erase, s"][0], "<=", 2)
    bench.judge(
        "Reads of histories to expire a day", await histories_read_by_expiry(bench), "<=", 0, ""
    )
