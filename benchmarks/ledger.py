"""What the ledger costs in store requests, and `copy` against `rclone copy`."""

import asyncio
import statistics
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

from benchmarks.bench import Bench
from benchmarks.clones import fill_store
from benchmarks.upkeep import large_archive
from dev.processes import clean_env
from dev.stack import tools
from dev.stack.servers import PASSWORD, USER
from histvault.storage.ledger.entry import Change
from histvault.storage.opening import open_repository
from histvault.storage.stores import Store
from histvault.storage.upkeep import compaction


@contextmanager
def counting_requests() -> Iterator[Any]:
    with mock.patch.object(Store, "_run", autospec=True, side_effect=Store._run) as run:
        yield run


async def _nothing() -> Change:
    return Change(action="sealed")


async def _requests(bench: Bench, env: dict[str, str], entries: int) -> tuple[int, int]:
    """To open an archive whose ledger is this long, and for an upkeep pass with nothing to do."""
    async with open_repository(settings := bench.settings(env), "write") as repo:
        await compaction.execute(repo, await compaction.plan_compaction(repo))
        while repo.ledger.head.number < entries:
            await repo.commit(_nothing)
        await repo.ledger.save_inventory()
    with counting_requests() as opening:
        async with open_repository(settings):
            pass
    async with open_repository(settings, "write") as repo:
        with counting_requests() as upkeep:
            await compaction.background_pass(repo)
    return opening.call_count, upkeep.call_count


def _rclone_seconds(bench: Bench, source: str, target: str) -> float:
    remote = {
        "TYPE": "s3",
        "PROVIDER": "Minio",
        "ENDPOINT": bench.stack.minio.url,
        "ACCESS_KEY_ID": USER,
        "SECRET_ACCESS_KEY": PASSWORD,
    }
    env = clean_env({f"RCLONE_CONFIG_S3_{name}": value for name, value in remote.items()})
    places = (each.replace("s3://", "s3:") for each in (source, target))
    command = [str(tools.conda_prefix(tools.RCLONE) / "bin/rclone"), "copy", "--config=", *places]
    began = time.monotonic()
    subprocess.run(command, env=env, check=True)
    return time.monotonic() - began


async def run(bench: Bench) -> None:
    bench.note("Store requests, by the ledger's length")
    rows = []
    for backend in ("embedded", "distributed"):
        await fill_store(bench, env := bench.fresh(backend), 20_000)
        bench.command(env, "rebuild")
        short, long = [await _requests(bench, env, entries) for entries in (10, 10_000)]
        rows.append([backend, short[0], long[0], short[1], long[1]])
        bench.judge(
            f"Requests to open, 10,000 entries / 10, {backend}", long[0] / short[0], "<=", 1
        )
        bench.judge(
            f"Requests of an idle upkeep pass, {backend}", max(short[1], long[1]), "<=", 10, ""
        )
    bench.table("|open, 10 entries|10,000|idle upkeep, 10 entries|10,000", rows)

    bench.note(f"A first copy of {bench.sizes[1]:,} runs, in seconds")
    rows = []
    for source, target in (
        ("embedded", "embedded"),
        ("distributed", "embedded"),
        ("embedded", "distributed"),
        ("distributed", "distributed"),
    ):
        env = await large_archive(bench, source, bench.sizes[1])
        origin, own, theirs = bench.settings(env).store_locations["default"], [], []
        for _ in range(bench.rounds):
            first, second = (
                bench.settings(bench.fresh(target)).store_locations["default"] for _ in range(2)
            )
            credentials = {k: v for k, v in bench.stack.env().items() if k.startswith("AWS_")}
            own.append(bench.command(credentials | env, "copy", "--to", first).seconds)
            theirs.append(await asyncio.to_thread(_rclone_seconds, bench, origin, second))
        route = " to ".join(
            "S3" if each == "distributed" else "folder" for each in (source, target)
        )
        rows.append([route, *(f"{statistics.median(each):.1f}" for each in (own, theirs))])
        ratio = statistics.median(b / a for a, b in zip(own, theirs, strict=True))
        bench.judge(f"Copy / rclone, {route}", ratio, ">=", 0.5)
    bench.table("|histvault|rclone", rows)
