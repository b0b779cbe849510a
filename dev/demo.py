"""Runs sample workflows, archives them, and shows one after Temporal has deleted it."""

import asyncio
import shlex
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import click

from dev.processes import HISTVAULT, Service, clean_env, eventually
from dev.samples import create_namespace, run_orders
from dev.stack.server import free_port
from dev.stack.servers import Temporal
from dev.stack.tools import temporal_cli

ROOT = Path(".demo")
ORDERS = 50
FAILED_ORDER = ("-n", "shop", "-w", "order-7")


async def demo(address: str) -> dict[str, str]:
    env = clean_env({"TEMPORAL_ADDRESS": address, "HISTVAULT_DATA_DIR": str(ROOT / "archive")})

    def run(program: str, *arguments: str, check: bool = True) -> None:
        print(f"\n$ {program} {shlex.join(arguments)}", flush=True)
        command = HISTVAULT if program == "histvault" else [str(temporal_cli())]
        subprocess.run([*command, *arguments], env=env, check=check, stderr=subprocess.STDOUT)

    async def temporal_lists(count: int) -> bool:
        return (await client.count_workflows("CloseTime IS NOT NULL")).count == count

    print(f"Running {ORDERS} checkouts on a Temporal dev server. One card in ten is declined.")
    client = await create_namespace(address, "shop")
    await run_orders(client, range(ORDERS))
    await eventually(lambda: temporal_lists(ORDERS))

    run("histvault", "archive", "-n", "shop")
    run("histvault", "list", "--limit", "5")
    run("temporal", "workflow", "delete", *FAILED_ORDER)
    await eventually(lambda: temporal_lists(ORDERS - 1), 120)
    run("temporal", "workflow", "show", *FAILED_ORDER, check=False)
    run("histvault", "show", *FAILED_ORDER)
    run("histvault", "status")
    run("histvault", "explain", *FAILED_ORDER)
    return env


async def serve(env: dict[str, str], *, wait: bool) -> None:
    ports = [f"--http-port={free_port(8240)}", f"--grpc-port={free_port(7240)}"]
    with Service(["serve", *ports], env, ROOT / "serve.log") as server:
        await server.listening()
        print(f"\nThe archive is in {ROOT / 'archive'}.")
        if not wait:
            print(f"For its web page:  .venv/bin/histvault serve --data-dir {ROOT / 'archive'}")
        else:
            print(f"Its web page is at {server.http}. Press Ctrl-C to stop.", flush=True)
            await server.ended(seconds=None)


@click.command()
@click.option(
    "--wait/--no-wait", default=sys.stdin.isatty(), help="Keep serving; the default at a terminal."
)
def main(wait: bool) -> None:
    Temporal(ROOT).stop()
    shutil.rmtree(ROOT, ignore_errors=True)
    with Temporal(ROOT).running() as server:
        env = asyncio.run(demo(server.address))
    with suppress(KeyboardInterrupt):
        asyncio.run(serve(env, wait=wait))


if __name__ == "__main__":
    main()
