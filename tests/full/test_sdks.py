"""One workload on the Go, Java and TypeScript SDKs, whose markers and failures differ.

- retried: an activity and two local activities at once, which back off and then succeed.
- local-fails: a local activity that backs off through a timer, and fails for good.
- times-out: an activity that is rate limited, and whose second attempt times out.
- parent: a child whose two attempts fail in different ways.

SAVE_HISTORIES=1 renews the histories that tests/enrich/test_sdks.py reads.
"""

import asyncio
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from dev.stack import tools
from histvault.enrich.rendering import event_json
from histvault.retrieval.history import StoredHistory
from tests.enrich.test_sdks import SAVED, SDKS, check_workload
from tests.support import wait_until_listed

SCENARIOS = ["retried", "local-fails", "times-out", "parent"]


def run(*command, cwd, **env):
    done = subprocess.run(command, cwd=cwd, env=os.environ | env, capture_output=True, text=True)
    assert done.returncode == 0, (done.stdout + done.stderr)[-4000:]


def program(name, packages):
    return shutil.which(name) or tools.conda_prefix(packages) / "bin" / name


def run_workload(sdk, folder, arguments):
    shutil.copytree(Path(__file__).with_name("sdks") / sdk, folder)
    if sdk == "go":
        tools.go("build", "-o", "workload", ".", cwd=folder)
        run(folder / "workload", *arguments, cwd=folder)
    elif sdk == "java":
        home = tools.java_home()
        own = {} if shutil.which("mvn") else {"JAVA_HOME": str(home)}
        fetch = ("-q", "-B", "dependency:copy-dependencies", "-DoutputDirectory=lib")
        run(program("mvn", tools.JAVA), *fetch, cwd=folder, **own)
        run(home / "bin/java", "-cp", "lib/*", "Workload.java", *arguments, cwd=folder)
    else:
        node = Path(program("node", tools.NODE))
        path = f"{node.parent}{os.pathsep}{os.environ['PATH']}"
        run("npm", "install", "--no-audit", "--no-fund", "--ignore-scripts", cwd=folder, PATH=path)
        run(node, "main.js", *arguments, cwd=folder)


def without_this_machine(value):
    if isinstance(value, dict):
        local = ("stackTrace", "normalName", "taskQueue", "workerVersion", "binaryChecksum")
        return {k: without_this_machine(v) for k, v in value.items() if k not in local}
    return value


@pytest.mark.parametrize("sdk", SDKS)
async def test_records_agree_with_the_sdk(embedded, client, stack, tmp_path, sdk):
    output = tmp_path / "seen.json"
    arguments = [stack.temporal.address, client.namespace, output, *SCENARIOS]
    await asyncio.to_thread(run_workload, sdk, tmp_path / sdk, arguments)
    await wait_until_listed(client, len(SCENARIOS) + 2)
    await embedded.archive(client.namespace)
    seen = json.loads(output.read_text())
    if os.environ.get("SAVE_HISTORIES"):
        lines = [
            {
                "events": [
                    without_this_machine(event_json(e)) for e in StoredHistory(data).parsed().all
                ]
            }
            for data in (await embedded.histories()).values()
        ]
        SAVED.mkdir(exist_ok=True)
        text = "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines)
        (SAVED / f"{sdk}.jsonl").write_text(text)
        (SAVED / f"{sdk}-seen.json").write_text(json.dumps(seen, indent=1, sort_keys=True) + "\n")
    await check_workload(embedded, sdk, seen)
