"""The chart, the alerts and the dashboards. Kubernetes, Dashboards and Grafana do not run here."""

import json
import math
import subprocess
from contextlib import suppress
from pathlib import Path

import click
import httpx
import pytest
import yaml

from dev.processes import eventually, settings_in_this_process
from dev.samples import run_orders
from dev.stack import tools
from dev.stack.server import answers, free_port
from histvault.cli import main
from histvault.model.rules import Policy

OPS = Path(__file__).parents[2] / "ops"
SETTINGS = {
    "store": "s3://archive/prod",
    "catalog": "https://opensearch:9200",
    "kafka_brokers": ["a:9092", "b:9092"],
    "namespaces": ["shop"],
    "max_rps": 1000000,
    "kafka_tls": True,
    "stores": {"cold": "s3://cold"},
    "rules": [{"workflow_type": "Pay*", "keep": "7y", "store": "cold"}],
}


def helm(action, values):
    program = tools.conda_prefix(tools.HELM) / "bin/helm"
    command = [program, action, OPS / "chart", "--values", "-"]
    return subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)


@pytest.mark.parametrize(
    ("mode", "commands"),
    [
        ("kafka", "consume copy expire export produce serve verify"),
        ("cronjob", "archive compact copy expire export serve status verify"),
    ],
)
def test_the_chart_renders_settings_and_commands_that_histvault_takes(mode, commands):
    values = {
        "mode": mode,
        "settings": SETTINGS,
        "envFromSecrets": ["credentials"],
        "fileSecrets": ["ca"],
        "server": {"enabled": True},
        "export": {"url": "s3://lake/temporal"},
        "expire": {"acceptRules": "0123456789abcdef"},
        "copy": {"url": "s3://second"},
        "consumer": {"keda": {"enabled": True}},
        "monitoring": {"enabled": True},
        "podLabels": {"azure.workload.identity/use": True},
        "image": {"pullSecrets": ["registry"]},
    }
    assert (linted := helm("lint", values)).returncode == 0, linted.stdout
    objects = list(filter(None, yaml.safe_load_all(helm("template", values).stdout)))
    (shared,) = (each["data"] for each in objects if each["kind"] == "ConfigMap")
    workloads = [each["spec"] for each in objects if each["kind"] in ("Deployment", "CronJob")]
    specs = [each.get("jobTemplate", {"spec": each})["spec"] for each in workloads]
    pods = [each["template"]["spec"] for each in specs]
    for spec, pod in zip(specs, pods, strict=True):
        assert spec["template"]["metadata"]["labels"]["azure.workload.identity/use"] == "true"
        assert pod["imagePullSecrets"] == [{"name": "registry"}]
        assert (spec.get("activeDeadlineSeconds", 0) > 0) == (pod["restartPolicy"] == "Never")
    assert sorted(pod["containers"][0]["args"][0] for pod in pods) == commands.split()
    for pod in pods:
        (container,) = pod["containers"]
        name, *arguments = container["args"]
        main.get_command(click.Context(main), name).make_context(name, arguments)
        with settings_in_this_process(
            shared | {each["name"]: each["value"] for each in container["env"]}
        ) as settings:
            assert (settings.kafka_brokers, settings.max_rps, settings.all_namespaces) == (
                ["a:9092", "b:9092"],
                1e6,
                False,
            )
            assert Policy(settings.rules).rules[0].store == "cold"
        assert (
            pod["securityContext"]["runAsNonRoot"]
            and {"secretRef": {"name": "credentials"}} in container["envFrom"]
        )
    kinds = {each["kind"] for each in objects}
    assert ({"ScaledObject", "PrometheusRule", "PodMonitor"} <= kinds) == (mode == "kafka")


@pytest.mark.parametrize(
    ("change", "message"),
    [({"store": "/data"}, "settings.store"), ({"kafka_password": "x"}, "is secret")],
)
def test_the_chart_refuses_what_would_lose_or_leak(change, message):
    assert message in helm("template", {"settings": SETTINGS | change}).stderr


def test_the_alerts_fire_as_meant_and_each_has_a_runbook():
    command = [
        tools.prometheus_program("promtool"),
        "test",
        "rules",
        OPS / "monitoring/alerts_test.yaml",
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    (group,) = yaml.safe_load((OPS / "chart/files/alerts.yaml").read_text())["groups"]
    runbook = (OPS.parent / "docs/runbook.md").read_text()
    assert [
        rule["alert"] for rule in group["rules"] if f"## {rule.get('alert', '')}" not in runbook
    ] == []


def test_jobs_that_fail_or_never_succeed_raise_alerts(tmp_path):
    values = {"mode": "cronjob", "settings": SETTINGS, "monitoring": {"enabled": True}}
    objects = filter(None, yaml.safe_load_all(helm("template", values).stdout))
    (rules,) = (each["spec"] for each in objects if each["kind"] == "PrometheusRule")
    (tmp_path / "rules.yaml").write_text(json.dumps(rules))

    def case(firing, **metrics):
        labels = '{namespace="default", cronjob="release-name-archive"}'
        series = [{"series": f"kube_cronjob_{k}{labels}", "values": v} for k, v in metrics.items()]
        expected = [{"labels": f'{{alertname="Histvault{name}"}}', "value": 1} for name in firing]
        query = 'count by (alertname) (ALERTS{alertstate="firing"})'
        check = {"expr": query, "eval_time": "60m", "exp_samples": expected}
        return {"interval": "1m", "input_series": series, "promql_expr_test": [check]}

    idle = {"created": "0x60", "status_active": "0x60", "status_last_schedule_time": "0+60x60"}
    cases = [
        case([], **idle, status_last_successful_time="10+60x60"),
        case(["JobFailed"], **idle, status_last_successful_time="10+60x50 3010x10"),
        case(["JobFailed", "ArchiveJobLate"], **idle),
        case(["ArchiveJobLate"], **idle | {"status_active": "1x60"}),
        case(["ArchiveJobLate"]),
    ]
    (tmp_path / "test.yaml").write_text(json.dumps({"rule_files": ["rules.yaml"], "tests": cases}))
    command = [tools.prometheus_program("promtool"), "test", "rules", tmp_path / "test.yaml"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


async def test_every_dashboards_panel_finds_data(cluster, shop):
    cluster.configure('[[rules]]\nsla = "1ms"')
    await cluster.archive(shop.namespace)
    saved = list(map(json.loads, (OPS / "monitoring/dashboards.ndjson").read_text().splitlines()))
    assert {each["id"] for thing in saved for each in thing["references"]} <= {
        thing["id"] for thing in saved
    }
    panels = [thing["attributes"] for thing in saved if thing["type"] == "visualization"]
    assert len(panels) == 6
    for panel in panels:
        text = json.loads(panel["kibanaSavedObjectMeta"]["searchSourceJSON"])["query"]["query"]
        aggs = {
            each["id"]: {
                each["type"]: {"field": each["params"]["field"]}
                | ({"fixed_interval": "1h"} if each["type"] == "date_histogram" else {})
            }
            for each in json.loads(panel["visState"])["aggs"]
            if each["type"] != "count"
        }
        query = {"size": 0, "query": {"query_string": {"query": text or "*"}}, "aggs": aggs}
        for result in (await cluster.opensearch("POST", "-archived/_search", query))[
            "aggregations"
        ].values():
            assert result.get("buckets") or result.get("value") or all(result["values"].values()), (
                panel["title"]
            )


async def test_every_grafana_panel_finds_data(cluster, client, tmp_path):
    panels = json.loads((OPS / "monitoring/grafana.json").read_text())["panels"]
    queries = [
        target["expr"].replace("$__rate_interval", "1m")
        for panel in panels
        for target in panel["targets"]
    ]
    address, empty = f"127.0.0.1:{free_port()}", []
    with (
        cluster.service("produce", "-n", client.namespace) as producer,
        cluster.service("consume") as consumer,
    ):
        targets = [
            (await each.ready()).url.removeprefix("http://") for each in (producer, consumer)
        ]
        job = {
            "job_name": "histvault",
            "scrape_interval": "500ms",
            "static_configs": [{"targets": targets}],
        }
        (tmp_path / "prometheus.yaml").write_text(json.dumps({"scrape_configs": [job]}))
        options = [
            "--config.file=prometheus.yaml",
            "--storage.tsdb.path=tsdb",
            f"--web.listen-address={address}",
        ]
        program = tools.prometheus_program("prometheus")
        with subprocess.Popen(
            [program, *options], cwd=tmp_path, stderr=subprocess.DEVNULL
        ) as prometheus:
            numbers = iter(range(1000))

            async def all_have_data():
                await run_orders(client, [next(numbers)])
                empty.clear()
                for query in queries:
                    found = httpx.get(
                        f"http://{address}/api/v1/query", params={"query": query}
                    ).json()["data"]["result"]
                    if not found or math.isnan(float(found[0]["value"][1])):
                        empty.append(query)
                return not empty

            try:
                await eventually(lambda: answers(f"http://{address}/-/ready"))
                with suppress(TimeoutError):
                    await eventually(all_have_data, 45, pause=0.5)
            finally:
                prometheus.kill()
    assert empty == []
