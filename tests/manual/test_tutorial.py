"""Types the tutorial's commands into a shell, and compares what they print with what it shows."""

import asyncio
import os
import re
import subprocess
import sys
from pathlib import Path

from temporalio.client import Client

from dev.processes import clean_env, eventually
from dev.shop import ORDERS
from dev.stack.servers import Temporal
from dev.stack.tools import temporal_cli
from tests.manual.pages import ROOT, blocks
from tests.site import Site
from tests.support import wait_until_listed

_GATEWAY = "127.0.0.1:7240"
# Times, run ids and durations.
_VARYING = r"\d{4}-\d\d-\d\dT[\d:.]+Z|[\da-f]{8}-[\da-f-]{27}|\b\d[\d.]*(ms|s|min)\b( \d+s\b)?"


class QuickToDelete(Temporal):
    """A dev server deletes a run once its queues have saved their place, which takes a minute."""

    def prepare(self):
        launch = super().prepare()
        launch.command.extend(
            f'--dynamic-config-value=history.{queue}ProcessorUpdateAckInterval="200ms"'
            for queue in ("transfer", "visibility")
        )
        return launch


def steps():
    session = "".join(blocks(ROOT / "docs/tutorial.md", "console"))
    return [step.split("\n", 1) for step in re.split(r"^\$ ", session, flags=re.MULTILINE)[1:]]


def comparable(shown, printed):
    """Both as words, without what varies and what the tutorial leaves out."""
    shown, printed = (re.sub(_VARYING, "*", text).split() for text in (shown, printed))
    return (shown[:-1], printed[: len(shown) - 1]) if shown[-1] == "…" else (shown, printed)


async def test_the_tutorial_prints_what_it_shows(tmp_path):
    path = [str(Path(sys.executable).parent), str(temporal_cli().parent), os.environ["PATH"]]
    env = {"HISTVAULT_DATA_DIR": str(tmp_path / "data"), "PATH": os.pathsep.join(path)}

    async def enter(command):
        return await asyncio.to_thread(
            subprocess.run,
            command,
            shell=True,
            cwd=ROOT,
            env=clean_env(env),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    async def failure_of(command):
        done = await enter(command)
        return done.returncode and done

    with QuickToDelete(tmp_path).running() as temporal:
        env["TEMPORAL_ADDRESS"] = temporal.address
        for command, shown in steps():
            if _GATEWAY in command:
                async with Site(None, tmp_path, env).serving() as server:
                    done = await enter(command.replace(_GATEWAY, server.grpc))
            elif "Error: " in shown:
                done = await eventually(lambda: failure_of(command), 120, pause=1)  # noqa: B023
            else:
                done = await enter(command)
            expected, printed = comparable(shown, done.stdout)
            assert printed == expected, command
            assert bool(done.returncode) == ("Error: " in shown), command
            if "dev.shop" in command:
                # A reader takes longer to type than Temporal takes to list the runs.
                shop = await Client.connect(temporal.address, namespace="shop")
                await wait_until_listed(shop, ORDERS)
