"""The wheel and the compose file."""

import json
import subprocess
import sys
from pathlib import Path

from dev.processes import clean_env, settings_in_this_process
from dev.stack import tools
from tests.support import quick_runs

ROOT = Path(__file__).parents[2]
UV = str(Path(sys.executable).with_name("uv"))


async def test_the_wheel_works_outside_the_checkout_without_extras(embedded, client, tmp_path):
    def run(*command, **env):
        return subprocess.run(
            command, cwd=tmp_path, env=clean_env(embedded.env | env), capture_output=True, text=True
        )

    assert run(UV, "build", "--wheel", "--out-dir", ".", ROOT).returncode == 0
    assert run(UV, "venv", "--python", sys.executable, "venv").returncode == 0
    (wheel,) = tmp_path.glob("*.whl")
    assert (
        run(
            UV, "pip", "install", "--python", "venv", "-c", ROOT / "constraints.txt", wheel
        ).returncode
        == 0
    )
    await quick_runs(client, 2)
    histvault = tmp_path / "venv/bin/histvault"
    assert run(histvault, "archive", "-n", client.namespace).stdout == "2 archived\n"
    assert (
        "WorkflowExecutionCompleted"
        in run(histvault, "show", "-n", client.namespace, "-w", "run-1").stdout
    )
    refused = run(histvault, "list", HISTVAULT_STORE="s3://bucket")
    assert refused.returncode == 2 and "extra 's3'" in refused.stderr


def test_the_compose_file_is_valid_and_its_settings_load():
    compose = tools.conda_prefix(tools.COMPOSE) / "bin/docker-compose"
    rendered = subprocess.check_output([compose, "config", "--format", "json"], cwd=ROOT)
    services = json.loads(rendered)["services"]
    assert {
        "temporal",
        "kafka",
        "minio",
        "opensearch",
        "dashboards",
        "producer",
        "consumer",
    } <= services.keys()
    assert {port["host_ip"] for each in services.values() for port in each.get("ports", [])} == {
        "127.0.0.1"
    }
    assert tools.MINIO[0] in Path(services["minio"]["build"]["context"], "Dockerfile").read_text()
    assert "ports" not in services["consumer"]
    with settings_in_this_process(services["consumer"]["environment"]) as settings:
        assert settings.kafka_brokers == ["kafka:19092"]
