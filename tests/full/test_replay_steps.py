"""The replay steps of docs/ci.md, run as they are written, on what `dump` writes for each SDK."""

import asyncio
import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from dev.samples import run_orders
from dev.stack import tools
from tests.full.test_sdks import SCENARIOS, program, run, run_workload
from tests.support import wait_until_listed

ROOT = Path(__file__).parents[2]


def step(language):
    return re.search(rf"```{language}\n(.*?)```", (ROOT / "docs/ci.md").read_text(), re.DOTALL)[1]


def replay(sdk, folder):
    if sdk == "python":
        (folder / "workflows.py").write_text(
            "from temporalio import workflow\n"
            "with workflow.unsafe.imports_passed_through():\n"
            "    from dev.samples import Checkout\n"
        )
        text = step("python").replace("[Checkout])", "[Checkout], workflow_runner=Unsandboxed())")
        imports = "from temporalio.worker import UnsandboxedWorkflowRunner as Unsandboxed\n"
        (folder / "replay.py").write_text(imports + text)
        run(sys.executable, "replay.py", cwd=folder, PYTHONPATH=str(ROOT))
    elif sdk == "go":
        (folder / "replay_test.go").write_text(step("go").replace("Checkout", "Probe"))
        run(program("go", tools.GO), "test", "-count=1", cwd=folder, CGO_ENABLED="0")
    elif sdk == "java":
        home, pom = tools.java_home(), folder / "pom.xml"
        pom.write_text(pom.read_text().replace("temporal-sdk<", "temporal-testing<"))
        own = {} if shutil.which("mvn") else {"JAVA_HOME": str(home)}
        fetch = ("-q", "-B", "dependency:copy-dependencies", "-DoutputDirectory=lib")
        run(program("mvn", tools.JAVA), *fetch, cwd=folder, **own)
        (folder / "Replay.java").write_text(
            step("java").replace("CheckoutImpl", "Workload.ProbeImpl")
        )
        run(home / "bin/javac", "-cp", "lib/*", "Replay.java", "Workload.java", cwd=folder)
        run(home / "bin/java", "-cp", f".{os.pathsep}lib/*", "Replay", cwd=folder)
    else:
        (folder / "replay.js").write_text(step("js"))
        run(program("node", tools.NODE), "replay.js", cwd=folder)


@pytest.mark.timeout(900)
@pytest.mark.parametrize("sdk", ["python", "go", "java", "typescript"])
async def test_a_sample_replays_and_a_changed_history_does_not(
    embedded, client, stack, tmp_path, sdk
):
    folder = tmp_path / sdk
    if sdk == "python":
        folder.mkdir()
        await wait_until_listed(client, len(await run_orders(client, range(6, 9))))
    else:
        arguments = [stack.temporal.address, client.namespace, tmp_path / "seen.json", *SCENARIOS]
        await asyncio.to_thread(run_workload, sdk, folder, arguments)
        await wait_until_listed(client, len(SCENARIOS) + 2)
    await embedded.archive(client.namespace)
    await embedded.run("dump", folder / "histories", "--one-per-path")
    await asyncio.to_thread(replay, sdk, folder)
    for file in (folder / "histories").glob("*.json"):
        file.write_text(re.sub('"name": "(Step|Reserve)"', '"name": "Other"', file.read_text()))
    with pytest.raises(AssertionError, match=r"(?i)non-?determini|TMPRL1100"):
        await asyncio.to_thread(replay, sdk, folder)
