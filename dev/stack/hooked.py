"""Temporal's full server on SQLite, built with histvault's hook. It has native archival too."""

import json
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, ClassVar

import yaml

from dev.stack import tools
from dev.stack.server import HOST, Launch
from dev.stack.servers import PASSWORD, USER, Temporal

HOOK = Path(__file__).parents[2] / "ops/hook"
_SERVICES = ("frontend", "history", "matching", "worker", "internal-frontend")
_DYNAMIC_CONFIG = {
    "history.archivalProcessorArchiveDelay": "0s",
    "history.retentionTimerJitterDuration": "0s",
    "system.namespaceMinRetentionLocal": "1s",
    "system.namespaceCacheRefreshInterval": "200ms",
    "system.forceSearchAttributesCacheRefreshOnRead": True,
    "frontend.namespaceRPS.visibility": 10_000,
    # Scripted runs are not retried, and by default a connection is closed after five minutes.
    "frontend.keepAliveMaxConnectionAge": "24h",
}


@cache
def build_hook() -> Path:
    program = tools.cache_dir() / "temporal-with-histvault"
    tools.go("build", "-trimpath", "-o", program, ".", cwd=HOOK)
    return program


class HookedTemporal(Temporal):
    name = "hooked"
    services: tuple[str, ...] = _SERVICES[:-1]
    usual_ports: ClassVar = dict.fromkeys(
        ("main", *_SERVICES[1:], *(f"{service}-members" for service in _SERVICES)), 0
    )

    def __init__(
        self, root: Path, histvault: Mapping[str, str], minio_url: str, token: str = ""
    ) -> None:
        """`histvault` holds the hook's `url` and `grpcAddress`."""
        super().__init__(root)
        self.histvault, self.minio_url, self.token = histvault, minio_url, token
        self.dynamic_config = dict(_DYNAMIC_CONFIG)

    def prepare(self) -> Launch:
        dynamic = {key: [{"value": value}] for key, value in self.dynamic_config.items()}
        (self.folder / "dynamic.yaml").write_text(json.dumps(dynamic))
        (self.folder / "server.yaml").write_text(json.dumps(self._config() | self.settings))
        env = {
            "AWS_ACCESS_KEY_ID": USER,
            "AWS_SECRET_ACCESS_KEY": PASSWORD,
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        command: list[str | Path] = [build_hook(), "--config-file", self.folder / "server.yaml"]
        command += ["--services", ",".join(self.services)]
        return Launch(command, env | {"HISTVAULT_HOOK_TOKEN": self.token})

    def _config(self) -> dict[str, Any]:
        # The archival section is the one that users are given, so that it is what gets tested.
        values = yaml.safe_load((HOOK / "temporal-values.yaml").read_text())["server"]
        given = {section: values[section] for section in ("archival", "namespaceDefaults")}
        given["archival"]["history"]["provider"]["customStores"]["histvault"] |= self.histvault
        for kind in given["archival"].values():
            native = {"region": "us-east-1", "endpoint": self.minio_url, "s3ForcePathStyle": True}
            kind["provider"]["s3store"] = native
            kind["provider"]["filestore"] = {"fileMode": "0600", "dirMode": "0700"}
        attributes = {"mode": "rwc", "setup": "true", "journal_mode": "wal", "synchronous": "0"}
        database = {"pluginName": "sqlite", "databaseName": str(self.folder / "temporal.db")}
        database |= {"connectAddr": HOST, "connectProtocol": "tcp"}
        sql = database | {"connectAttributes": attributes, "maxConns": 1, "maxIdleConns": 1}
        ports = self.ports | {"frontend": self.ports["main"]}
        cluster = {"enabled": True, "initialFailoverVersion": 1, "rpcAddress": self.address}
        return {
            **given,
            "log": {"stdout": True, "level": "info"},
            "persistence": {
                "defaultStore": "sqlite",
                "visibilityStore": "sqlite",
                "numHistoryShards": 1,
                "datastores": {"sqlite": {"sql": sql}},
            },
            "global": {"membership": {"broadcastAddress": HOST}},
            "services": {
                name: {
                    "rpc": {
                        "grpcPort": ports[name],
                        "membershipPort": ports[f"{name}-members"],
                        "bindOnIP": HOST,
                    }
                }
                for name in self.services
            },
            "clusterMetadata": {
                "failoverVersionIncrement": 10,
                "masterClusterName": "active",
                "currentClusterName": "active",
                "clusterInformation": {"active": cluster},
            },
            "dynamicConfigClient": {
                "filepath": str(self.folder / "dynamic.yaml"),
                "pollInterval": "60s",
            },
        }

    def is_ready(self) -> bool:
        return self._answers("temporal-system")
