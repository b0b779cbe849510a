"""Kubernetes' API server with etcd. There is no node, so no pod ever runs."""

import json
import ssl
import urllib.request
from pathlib import Path
from typing import Any, ClassVar

import trustme

from dev.stack import tools
from dev.stack.server import HOST, Launch, Server, answers
from dev.stack.servers import PASSWORD, USER


class Etcd(Server):
    name = "etcd"
    usual_ports: ClassVar = {"main": 2379, "peer": 2380}

    def prepare(self) -> Launch:
        peer = f"http://{HOST}:{self.ports['peer']}"
        options = {
            "data-dir": self.folder / "data",
            "listen-client-urls": self.url,
            "advertise-client-urls": self.url,
            "listen-peer-urls": peer,
            "initial-advertise-peer-urls": peer,
            "initial-cluster": f"default={peer}",
        }
        program = tools.conda_prefix(tools.KUBERNETES) / "bin/etcd"
        return Launch([program, *(f"--{name}={value}" for name, value in options.items())])

    def is_ready(self) -> bool:
        return answers(f"{self.url}/health")


class ApiServer(Server):
    name = "kube-apiserver"
    usual_ports: ClassVar = {"main": 6443}

    def __init__(self, root: Path, etcd: Etcd) -> None:
        super().__init__(root)
        self._etcd, self._ca_file = etcd, self.folder / "ca.pem"
        self.kubeconfig = self.folder / "kubeconfig"

    def prepare(self) -> Launch:
        authority, pem = trustme.CA(), self.folder / "server.pem"
        authority.cert_pem.write_to_path(self._ca_file)
        authority.issue_cert(HOST).private_key_and_cert_chain_pem.write_to_path(pem)
        (self.folder / "tokens").write_text(f"{PASSWORD},{USER},1,system:masters\n")
        cluster = {"server": f"https://{self.address}", "certificate-authority": str(self._ca_file)}
        config = {
            "clusters": [{"name": "local", "cluster": cluster}],
            "users": [{"name": USER, "user": {"token": PASSWORD}}],
            "contexts": [{"name": "local", "context": {"cluster": "local", "user": USER}}],
            "current-context": "local",
        }
        self.kubeconfig.write_text(json.dumps(config))
        options = {
            "etcd-servers": self._etcd.url,
            "bind-address": HOST,
            "advertise-address": HOST,
            "endpoint-reconciler-type": "none",
            "secure-port": self.ports["main"],
            "tls-cert-file": pem,
            "tls-private-key-file": pem,
            "token-auth-file": self.folder / "tokens",
            "service-account-issuer": "https://kubernetes.default.svc",
            "service-account-key-file": pem,
            "service-account-signing-key-file": pem,
            "service-cluster-ip-range": "10.0.0.0/24",
        }
        program = tools.conda_prefix(tools.KUBERNETES) / "bin/kube-apiserver"
        return Launch([program, *(f"--{name}={value}" for name, value in options.items())])

    def request(self, path: str, body: Any = None) -> bytes:
        """A POST if there is a body."""
        headers = {"Authorization": f"Bearer {PASSWORD}", "Content-Type": "application/json"}
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(f"https://{self.address}{path}", data, headers)
        tls = ssl.create_default_context(cafile=self._ca_file)
        with urllib.request.urlopen(request, timeout=30, context=tls) as reply:
            return bytes(reply.read())

    def is_ready(self) -> bool:
        try:
            return self.request("/readyz") == b"ok"
        except OSError:
            return False
