"""Rebuild and verify, as whole commands, on archives of two sizes."""

from benchmarks import archiving
from benchmarks.bench import Bench
from benchmarks.clones import fill_store


async def large_archive(bench: Bench, backend: str, runs: int) -> dict[str, str]:
    """Made once, for every section that needs it."""
    if (backend, runs) not in bench.archives:
        env = bench.fresh(backend)
        await fill_store(bench, env, runs)
        bench.archives[backend, runs] = env, bench.command(env, "rebuild")
    return bench.archives[backend, runs][0]


async def run(bench: Bench) -> None:
    bench.archiving_rate = bench.archiving_rate or {
        each.__name__: await archiving.fastest_rate(bench, each)
        for each in (archiving.embedded, archiving.distributed)
    }
    bench.note("Rebuild and verify")
    rows = []
    for backend in ("embedded", "distributed"):
        results = {}
        for runs in bench.sizes:
            env = await large_archive(bench, backend, runs)
            results["rebuild", runs] = bench.archives[backend, runs][1]
            results["verify", runs] = bench.command(env, "verify")
        for command in ("rebuild", "verify"):
            small, large = (results[command, runs] for runs in bench.sizes)
            rates = [runs / results[command, runs].seconds for runs in bench.sizes]
            rows.append(
                [command, backend, *map(round, rates), round(small.peak_mb), round(large.peak_mb)]
            )
            ratio = min(rates) / bench.archiving_rate[backend]
            bench.judge(f"{command.title()} / archiving, {backend}", ratio, ">=", 5)
            growth = large.peak_mb / small.peak_mb
            bench.judge(f"{command.title()} memory at ten times, {backend}", growth, "<=", 1.25)
    small_size, large_size = (f"{runs:,}" for runs in bench.sizes)
    bench.table(
        f"||runs/s at {small_size}|at {large_size}|MB at {small_size}|at {large_size}", rows
    )
