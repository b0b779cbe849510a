"""Temporal as it is run in production: on PostgreSQL and OpenSearch, or replicated."""

import json
import re
import secrets
import subprocess
import time
import urllib.request
from pathlib import Path
from typing import Any

import grpc
import jwt
from cryptography.hazmat.primitives.asymmetric import rsa
from temporalio.api.workflowservice.v1 import CountWorkflowExecutionsRequest, WorkflowServiceStub

from dev.stack import tools
from dev.stack.hooked import HOOK, HookedTemporal
from dev.stack.server import HOST, Launch
from dev.stack.servers import USER, Postgres


class _Stock(HookedTemporal):
    """Without the hook, and with archival as in the official image: on, but in no namespace."""

    def __init__(self, root: Path) -> None:
        super().__init__(root, {}, "")
        provider = {"filestore": {"fileMode": "0600", "dirMode": "0700"}}
        enabled = {"state": "enabled", "enableRead": True, "provider": provider}
        unused = {"state": "disabled", "URI": f"file://{self.folder}/archival"}
        kinds = ("history", "visibility")
        self.settings["archival"] = dict.fromkeys(kinds, enabled)
        self.settings["namespaceDefaults"] = {"archival": dict.fromkeys(kinds, unused)}


class FullTemporal(_Stock):
    """With the JWT authorizer. Whoever starts it serves `public_keys()` at `keys_url`."""

    services = (*HookedTemporal.services, "internal-frontend")

    def __init__(self, root: Path, postgres: Postgres, opensearch_url: str) -> None:
        super().__init__(root)
        self._postgres, self._opensearch_url = postgres, opensearch_url
        self._key = rsa.generate_private_key(65537, 2048)
        self.index, self.keys_url = f"temporal_visibility_v1_{secrets.token_hex(4)}", ""

    def public_keys(self) -> dict[str, Any]:
        key = jwt.algorithms.RSAAlgorithm.to_jwk(self._key.public_key(), as_dict=True)
        return {"keys": [key | {"kid": "1"}]}

    def token_for(self, *permissions: str, seconds: float = 3600) -> str:
        claims = {"sub": "someone", "permissions": permissions, "exp": int(time.time() + seconds)}
        return jwt.encode(claims, self._key, "RS256", {"kid": "1"})

    def admins_metadata(self) -> tuple[tuple[str, str], ...]:
        return (("authorization", f"Bearer {self.token_for('temporal-system:admin')}"),)

    def prepare(self) -> Launch:
        launch = super().prepare()
        module = tools.go("list", "-m", "-f", "{{.Dir}}", "go.temporal.io/server", cwd=HOOK)
        self._create_tables(Path(module.strip(), "schema/postgresql/v12"))
        self._create_index(Path(module.strip(), "schema/elasticsearch/visibility/versioned"))
        return launch

    def _create_tables(self, schemas: Path) -> None:
        version = re.findall(r'const Version = "(.*)"', (schemas / "version.go").read_text())[0]
        script = (schemas / "temporal/schema.sql").read_text() + (
            "; CREATE TABLE schema_version AS SELECT 0 AS version_partition, "
            f"'postgres' AS db_name, '{version}' AS curr_version;"
        )
        psql = tools.conda_prefix(tools.POSTGRES) / "bin/psql"
        url = f"postgresql://{USER}@{self._postgres.address}/postgres"
        subprocess.run([psql, "-q", "-vON_ERROR_STOP=1", url], input=script, text=True, check=True)

    def _create_index(self, versions: Path) -> None:
        newest = max(versions.iterdir(), key=lambda folder: int(folder.name[1:]))
        template = json.loads((newest / "index_template_v7.json").read_text())
        body = json.dumps({part: template[part] for part in ("settings", "mappings")}).encode()
        url, headers = f"{self._opensearch_url}/{self.index}", {"Content-Type": "application/json"}
        urllib.request.urlopen(urllib.request.Request(url, body, headers, method="PUT")).close()

    def _config(self) -> dict[str, Any]:
        config = super()._config()
        sql = {"pluginName": "postgres12", "databaseName": "postgres", "user": USER, "maxConns": 8}
        sql |= {"connectAddr": self._postgres.address, "connectProtocol": "tcp"}
        url = {"scheme": "http", "host": self._opensearch_url.removeprefix("http://")}
        search = {"version": "v7", "url": url, "indices": {"visibility": self.index}}
        config["persistence"] = {
            "defaultStore": "sql",
            "visibilityStore": "search",
            "numHistoryShards": 4,
            "datastores": {"sql": {"sql": sql}, "search": {"elasticsearch": search}},
        }
        config["global"]["authorization"] = {
            "authorizer": "default",
            "claimMapper": "default",
            "jwtKeyProvider": {"keySourceURIs": [self.keys_url]},
        }
        return config

    def is_ready(self) -> bool:
        request = CountWorkflowExecutionsRequest(namespace="temporal-system")
        with grpc.insecure_channel(self.address) as channel:
            stub: Any = WorkflowServiceStub(channel)
            try:
                stub.CountWorkflowExecutions(request, timeout=5, metadata=self.admins_metadata())
            except grpc.RpcError:
                return False
        return True


class ReplicatedTemporal(_Stock):
    """One of several clusters, which `temporal operator cluster upsert` joins."""

    def __init__(self, root: Path, cluster: str, number: int) -> None:
        super().__init__(root / cluster)
        address = f"{HOST}:{self.ports['main']}"
        own = {"enabled": True, "initialFailoverVersion": number, "rpcAddress": address}
        self.settings["clusterMetadata"] = {
            "enableGlobalNamespace": True,
            "failoverVersionIncrement": 10,
            "masterClusterName": cluster,
            "currentClusterName": cluster,
            "clusterInformation": {cluster: own},
        }
        self.dynamic_config["system.clusterMetadataRefreshInterval"] = "1s"
