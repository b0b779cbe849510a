import asyncio
import importlib
import sys
import time
from pathlib import Path

import click

from benchmarks.bench import Bench

SECTIONS = (
    "archiving",
    "latency",
    "day",
    "memory",
    "scaling",
    "upkeep",
    "ledger",
    "reading",
    "analytics",
    "interfaces",
    "uses",
    "growth",
    "writing",
    "native",
)


QUICK_SECTIONS = ("archiving", "reading", "uses", "growth")


@click.command()
@click.option("--quick", is_flag=True, help="The main sections, on smaller inputs.")
@click.argument("sections", nargs=-1, type=click.Choice(SECTIONS))
@click.option("--runs", default=6000, help="Real runs in the workload.")
@click.option("--rounds", default=3, help="Measured rounds, after the warm-up.")
@click.option(
    "--large", default=1_000_000, help="Runs in the large archives; the small have a tenth."
)
def main(sections: tuple[str, ...], runs: int, rounds: int, large: int, quick: bool) -> None:
    """Run the benchmarks: all of them, or the named sections. A missed target exits with 1."""
    if quick:
        sections, runs, large = sections or QUICK_SECTIONS, min(runs, 1500), min(large, 100_000)
    bench, began = Bench(Path(".bench"), runs, rounds, large), time.monotonic()

    async def run() -> None:
        await bench.make_workload()
        for section in sections or SECTIONS:
            await importlib.import_module(f"benchmarks.{section}").run(bench)
            bench.print_verdicts()
            print(f"{(time.monotonic() - began) / 60:.1f} minutes so far", flush=True)

    with bench.servers():
        asyncio.run(run())
    if bench.missed:
        sys.exit("Missed: " + "; ".join(bench.missed))


main()
