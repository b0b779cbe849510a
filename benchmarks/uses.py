"""grep against zstd and grep, search by part of an id, and dump against Temporal's CLI."""

import asyncio
import shlex
import shutil
import statistics
from functools import partial
from pathlib import Path

from benchmarks.bench import Bench, median_ms, process
from benchmarks.upkeep import large_archive
from dev.samples import make_order
from dev.stack.tools import conda_prefix, temporal_cli
from histvault import Archive
from histvault.storage.opening import open_repository

# In one of the real histories, of which the large archives are made.
RARE = make_order(7).customer
SHOWN_BY_TEMPORAL = 30


async def run(bench: Bench) -> None:
    await grep(bench)
    await part_of_an_id(bench)
    await dump(bench)


async def grep(bench: Bench) -> None:
    bench.note("grep for a rare text, as a whole command")
    zstd, rows = (
        shutil.which("zstd") or await asyncio.to_thread(conda_prefix, ("zstd",)) / "bin/zstd",
        [],
    )
    for backend in ("embedded", "distributed"):
        peaks = []
        for runs in bench.sizes:
            env = await large_archive(bench, backend, runs)
            rounds = [bench.command(env, "grep", RARE) for _ in range(bench.rounds + 1)][1:]
            seconds = statistics.median(each.seconds for each in rounds)
            peaks.append(max(each.peak_mb for each in rounds))
            rows.append([backend, f"{runs:,}", f"{seconds:.2f}", round(peaks[-1])])
        bench.judge(f"grep's memory at ten times, {backend}", peaks[1] / peaks[0], "<=", 1.25)
        if backend == "embedded":
            store = shlex.quote(str(Path(env["HISTVAULT_DATA_DIR"]) / "store"))
            line = f"find {store} -name '*.pb.zst' -exec {zstd} -dcq {{}} + | grep -acF {RARE}"
            pipeline = process({"LC_ALL": "C"}, "sh", "-c", line)
            baseline = await median_ms([pipeline] * bench.rounds) / 1000
            rows.append(["zstd -dc | grep -F", f"{runs:,}", f"{baseline:.2f}", ""])
            bench.judge("grep / (zstd -dc | grep -F)", seconds / baseline, "<=", 2)
    bench.table("|runs|seconds|MB", rows)


async def part_of_an_id(bench: Bench) -> None:
    bench.note("A search for part of a workflow id that one run has, in ms")
    rows = []
    for backend in ("embedded", "distributed"):
        rows.append([backend])
        for runs in bench.sizes:
            env = await large_archive(bench, backend, runs)
            async with open_repository(bench.settings(env)) as repo:
                search = partial(Archive(repo).search, f"WorkflowId CONTAINS 'er-{runs // 2}'")
                assert len((await search()).runs) == 1
                rows[-1].append(f"{await median_ms([search] * bench.rounds):.0f}")
    bench.table("|{:,}|{:,}".format(*bench.sizes), rows)


async def dump(bench: Bench) -> None:
    bench.note("Histories as JSON files, in runs/s")
    address, namespace = bench.stack.temporal.address, bench.namespace
    show = (str(temporal_cli()), "workflow", "show", "--address", address, "-n", namespace)
    loop = 1000 / await median_ms(
        process({}, *show, "-w", f"order-{number}", "-o", "json")
        for number in range(min(SHOWN_BY_TEMPORAL, bench.runs))
    )
    rows = [["temporal workflow show", f"{loop:.1f}"]]
    for backend in ("embedded", "distributed"):
        env, folder = await large_archive(bench, backend, bench.sizes[0]), bench.scratch / "dump"
        runs = min(bench.sizes[0], 20_000)
        for options in ((), ("--one-per-path",)):
            done = bench.command(env, "dump", str(folder), f"--limit={runs}", *options)
            shutil.rmtree(folder)
            rows.append([" ".join(("dump", *options, backend)), f"{runs / done.seconds:.0f}"])
            if not options:
                ratio = runs / done.seconds / loop
                bench.judge(f"dump / temporal workflow show, {backend}", ratio, ">=", 50)
    bench.table("|runs/s", rows)
