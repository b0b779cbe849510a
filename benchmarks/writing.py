"""How long each command that changes an archive takes, on archives of three sizes."""

from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path

from benchmarks.bench import Bench
from benchmarks.clones import RUNS_PER_DAY, first_day
from benchmarks.upkeep import large_archive
from histvault.kafka import Kafka
from histvault.model.times import now

SMALLEST = 100


def configure(env: dict[str, str], runs: int) -> dict[str, str]:
    """A second store, a run log, and a rule under which the oldest day has expired."""
    folder = Path(env["HISTVAULT_DATA_DIR"])
    folder.mkdir(exist_ok=True)
    cold = f"{env['HISTVAULT_STORE']}-cold" if "HISTVAULT_STORE" in env else folder / "cold"
    keep = now() - first_day(runs) - timedelta(days=1)
    (folder / "writing.toml").write_text(f"""
        stores.cold = "{cold}"
        rules = [{{ namespace = "shop", keep = "{keep.total_seconds():.0f}s" }}]
        run_logs = [{{ name = "log", url = "sqlite:///{folder}/log.db", enabled = false }}]
    """)
    return env | {"HISTVAULT_CONFIG": str(folder / "writing.toml")}


def commands(bench: Bench, runs: int, backend: str) -> Iterator[tuple[str, str]]:
    """In an order in which each has work to do."""
    real = f"-n {bench.namespace}"
    yield f"archive, {bench.runs:,} new runs", f"archive {real}"
    yield "archive, none new", f"archive {real}"
    yield f"reconcile, {bench.runs:,} runs", f"reconcile {real}"
    yield "retry, none stuck", "retry"
    if backend == "distributed":
        yield f"replay, {bench.runs:,} runs", "replay"
    yield "runlog create", "runlog create log"
    yield "runlog sync, all", "runlog sync log"
    yield "runlog sync, none new", "runlog sync log"
    yield "compact, all", "compact --yes"
    yield "erase, one run", "erase --yes -n shop -w order-7"
    second_day = (first_day(runs) + timedelta(days=1)).date()
    yield f"migrate, a day of {RUNS_PER_DAY:,}", f"migrate --yes --to cold --before {second_day}"
    # The real runs are kept between benchmarks, and may be too old to bear the clock out.
    yield "expire, a day's worth", "expire --yes --accept-rules --trust-clock"


async def publish_real_runs(bench: Bench, env: dict[str, str]) -> None:
    kafka = Kafka(bench.settings(env))
    await kafka.create_topics()
    async with kafka.producer() as producer:
        await kafka.publish_events(producer, await bench.listed(bench.namespace))


async def run(bench: Bench) -> None:
    """It uses the large archives up, so it comes after the sections that share them."""
    sizes = SMALLEST, *bench.sizes
    for backend in ("embedded", "distributed"):
        rows: dict[str, list[str]] = {}
        for runs in sizes:
            env = configure(await large_archive(bench, backend, runs), runs)
            del bench.archives[backend, runs]
            if backend == "distributed":
                await publish_real_runs(bench, env)
            for name, arguments in commands(bench, runs, backend):
                done = bench.command(env, *arguments.split())
                rows.setdefault(name, []).append(f"{done.seconds:.1f} s, {done.peak_mb:.0f} MB")
        bench.note(f"Each command that writes, {backend}")
        headings = "".join(f"|{runs:,} runs" for runs in sizes)
        bench.table(headings, [[name, *cells] for name, cells in rows.items()])
