"""The chart in a real API server. No pod runs, since there is no node."""

import json
import subprocess

from dev.stack import tools
from dev.stack.kubernetes import ApiServer, Etcd
from tests.ops.test_deployment import OPS, SETTINGS

VALUES = {
    "settings": SETTINGS,
    "envFromSecrets": ["credentials"],
    "fileSecrets": ["ca"],
    "image": {"pullSecrets": ["registry"]},
    "podLabels": {"azure.workload.identity/use": True},
    "server": {"enabled": True},
    "export": {"url": "s3://lake/temporal"},
    "copy": {"url": "s3://second"},
}


def test_the_chart_installs_and_upgrades_and_its_pods_are_admitted_as_restricted(tmp_path):
    with Etcd(tmp_path).running() as etcd, ApiServer(tmp_path, etcd).running() as api:
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        api.request("/api/v1/namespaces", {"metadata": {"name": "archive", "labels": labels}})

        def items(group, kind):
            return json.loads(api.request(f"/apis/{group}/v1/namespaces/archive/{kind}"))["items"]

        for mode, roles in (
            ("kafka", "consumer copier expire export producer server verify"),
            ("cronjob", "archive compact copier expire export server status verify"),
        ):
            helm = [tools.conda_prefix(tools.HELM) / "bin/helm", f"--kubeconfig={api.kubeconfig}"]
            command = [
                *helm,
                "upgrade",
                "--install",
                "-n",
                "archive",
                "vault",
                OPS / "chart",
                "-f",
                "-",
            ]
            subprocess.run(
                command, input=json.dumps(VALUES | {"mode": mode}), text=True, check=True
            )
            jobs = [each["spec"]["jobTemplate"] for each in items("batch", "cronjobs")]
            pods = [each["spec"]["template"] for each in (*items("apps", "deployments"), *jobs)]
            assert sorted(pod["spec"]["containers"][0]["name"] for pod in pods) == roles.split()
            for pod in pods:
                pod["metadata"]["name"] = "trial"
                admitted = json.loads(
                    api.request("/api/v1/namespaces/archive/pods?dryRun=All", pod)
                )
                assert admitted["spec"]["imagePullSecrets"] == [{"name": "registry"}]
