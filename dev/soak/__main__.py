import asyncio
import shutil
import sys
import time
from pathlib import Path

import click

from dev.soak.run import Soak
from dev.stack import Stack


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
        for server in (each for each in stack.servers if each.log.exists()):
            shutil.copy(server.log, logs / f"{server.name}.log")
        stack.clean()
    for name, count in report.faults.items():
        print(f"{count:>6}  {name}")
    print(
        f"{report.started:,} runs and {report.faults.total()} faults in "
        f"{(time.monotonic() - began) / 60:.0f} min, with {report.erased} erased and {report.held} "
        f"held: {report.lost} lost, {report.doubled} doubled, {report.different} different"
    )
    for failure in report.failures:
        print(failure)
    sys.exit(0 if report.passed else f"The soak failed. Its logs are in {logs}.")


main()
