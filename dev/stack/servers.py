"""How each real server is configured and started on loopback."""

import base64
import hashlib
import json
import re
import shutil
import subprocess
import uuid
from pathlib import Path
from typing import ClassVar

import trustme
from cryptography.hazmat.primitives import serialization

from dev.stack import tools
from dev.stack.server import HOST, Launch, Server, answers

USER = "histvault"
PASSWORD = "histvault-local"
JAVA_OPTIONS = ["-Djava.net.preferIPv4Stack=true"]


class Unprivileged(Server):
    """A server that refuses to run as root."""

    user = "nobody" if tools.is_root() else None

    @property
    def work_dir(self) -> Path:
        if not self.user:
            return self.folder / "work"
        # That user may not be able to reach a checkout that root owns.
        return tools.cache_dir() / f"work-{hashlib.sha256(bytes(self.folder)).hexdigest()[:12]}"


class Temporal(Server):
    name = "temporal"
    usual_ports: ClassVar = {"main": 7233, "ui": 8233}

    def prepare(self) -> Launch:
        options = {
            "ip": HOST,
            "port": self.ports["main"],
            "ui-port": self.ports["ui"],
            "db-filename": self.folder / "temporal.db",
            "log-level": "error",
        }
        pragmas = ["--sqlite-pragma=journal_mode=WAL", "--sqlite-pragma=synchronous=OFF"]
        flags = [f"--{name}={value}" for name, value in options.items()]
        return Launch([tools.temporal_cli(), "server", "start-dev", *flags, *pragmas])

    def is_ready(self) -> bool:
        return self._answers("default")

    def _answers(self, namespace: str) -> bool:
        command = [
            "workflow",
            "count",
            "-n",
            namespace,
            "--disable-config-env",
            "--disable-config-file",
        ]
        probe = [str(tools.temporal_cli()), *command, f"--address={self.address}"]
        return subprocess.run(probe, capture_output=True, check=False).returncode == 0


class MinIO(Server):
    name = "minio"
    usual_ports: ClassVar = {"main": 9000}
    # Whether it walks over every object in the background, as it does by default.
    scans = True

    def prepare(self) -> Launch:
        program = tools.conda_prefix(tools.MINIO) / "bin/minio"
        env = {"ROOT_USER": USER, "ROOT_PASSWORD": PASSWORD, "UPDATE": "off", "BROWSER": "off"}
        env |= self.settings
        options = ["--address", self.address, "--certs-dir", str(self.folder / "certs")]
        return Launch(
            [program, "server", *options, self.folder / "data"],
            {f"MINIO_{name}": value for name, value in env.items()}
            | {"_MINIO_SCANNER": "on" if self.scans else "off"},
        )

    def is_ready(self) -> bool:
        return answers(f"{self.url}/minio/health/cluster")


class Kafka(Server):
    """One broker with a plain listener, and a second one that needs TLS and SASL."""

    name = "kafka"
    usual_ports: ClassVar = {"main": 9092, "controller": 9093, "secure": 9094}

    @property
    def ca_file(self) -> Path:
        return self.folder / "ca.pem"

    def prepare(self) -> Launch:
        java: list[str | Path] = [tools.java_home() / "bin/java", "-Xmx512m", "-XX:+UseSerialGC"]
        java += [*JAVA_OPTIONS, "-cp", tools.kafka_classpath()]
        config = self.folder / "server.properties"
        properties = self._properties() | self.settings
        config.write_text("".join(f"{k}={v}\n" for k, v in properties.items()))
        if not (self.folder / "data/meta.properties").exists():
            self._write_certificates()
            user = f"SCRAM-SHA-512=[name={USER},password={PASSWORD}]"
            options = ["--standalone", "-t", uuid.uuid4().hex[:21] + "A", "--add-scram", user]
            formatting = [*java, "kafka.tools.StorageTool", "format", "-c", config, *options]
            subprocess.run(formatting, check=True, capture_output=True)
        self.log.unlink(missing_ok=True)
        return Launch([*java, "kafka.Kafka", config])

    def _write_certificates(self) -> None:
        authority = trustme.CA()
        authority.cert_pem.write_to_path(self.ca_file)
        certificate = authority.issue_cert(HOST)
        # Kafka reads PKCS #8 keys only.
        key = serialization.load_pem_private_key(certificate.private_key_pem.bytes(), None)
        pkcs8 = key.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.NoEncryption(),
        )
        (self.folder / "broker.pem").write_bytes(pkcs8 + certificate.cert_chain_pems[0].bytes())

    def _properties(self) -> dict[str, object]:
        roles = {"PLAINTEXT": "main", "SASL_SSL": "secure", "CONTROLLER": "controller"}
        listeners = ",".join(f"{name}://{HOST}:{self.ports[role]}" for name, role in roles.items())
        security = "org.apache.kafka.common.security"
        return {
            "process.roles": "broker,controller",
            "node.id": 1,
            "listeners": listeners,
            "advertised.listeners": listeners,
            "controller.listener.names": "CONTROLLER",
            "controller.quorum.bootstrap.servers": f"{HOST}:{self.ports['controller']}",
            "listener.security.protocol.map": (
                "PLAINTEXT:PLAINTEXT,SASL_SSL:SASL_SSL,CONTROLLER:PLAINTEXT"
            ),
            "log.dirs": self.folder / "data",
            "auto.create.topics.enable": "false",
            "offsets.topic.replication.factor": 1,
            "offsets.topic.num.partitions": 1,
            "transaction.state.log.replication.factor": 1,
            "group.initial.rebalance.delay.ms": 0,
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": self.folder / "broker.pem",
            "sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-512",
            "listener.name.sasl_ssl.plain.sasl.jaas.config": (
                f'{security}.plain.PlainLoginModule required user_{USER}="{PASSWORD}";'
            ),
            "listener.name.sasl_ssl.scram-sha-512.sasl.jaas.config": (
                f"{security}.scram.ScramLoginModule required;"
            ),
        }

    def is_ready(self) -> bool:
        return "Kafka Server started" in self.log.read_text(errors="replace")


class OpenSearch(Unprivileged):
    name = "opensearch"
    usual_ports: ClassVar = {"main": 9200, "transport": 9300}

    def prepare(self) -> Launch:
        home = tools.conda_prefix(tools.JAVA) / "libexec/opensearch"
        (home / "plugins").mkdir(exist_ok=True)
        work, user = self.work_dir, self.user
        config = work / "config"
        if not (self.folder / "configured").exists():
            shutil.rmtree(work, ignore_errors=True)
            shutil.copytree(home / "config", config)
            (work / "tmp").mkdir()
            jvm = config / "jvm.options"
            jvm.write_text(re.sub(r"(?m)^.*(logs/|HeapDump).*$", "", jvm.read_text()))
            if user:
                for path in [work, *work.rglob("*")]:
                    shutil.chown(path, user)
            (self.folder / "configured").touch()
        settings = {
            "discovery.type": "single-node",
            "network.host": HOST,
            "http.port": self.ports["main"],
            "transport.port": self.ports["transport"],
            "path.data": work / "data",
            "path.logs": work / "logs",
            "cluster.routing.allocation.disk.threshold_enabled": "false",
        }
        env = {
            "OPENSEARCH_JAVA_HOME": str(tools.java_home()),
            "OPENSEARCH_PATH_CONF": str(config),
            "OPENSEARCH_TMPDIR": str(work / "tmp"),
            "OPENSEARCH_JAVA_OPTS": " ".join(JAVA_OPTIONS),
        }
        flags = [f"-E{name}={value}" for name, value in (settings | self.settings).items()]
        return Launch([home / "bin/opensearch", *flags], env, user)

    def is_ready(self) -> bool:
        return answers(f"{self.url}/_cluster/health?wait_for_status=yellow&timeout=1s")


class Azurite(Server):
    name = "azurite"
    usual_ports: ClassVar = {"main": 10000}
    key = base64.b64encode(PASSWORD.encode()).decode()

    def prepare(self) -> Launch:
        self.log.unlink(missing_ok=True)
        options = ["--blobHost", HOST, "--blobPort", str(self.ports["main"]), "--silent"]
        options += ["--inMemoryPersistence", "--skipApiVersionCheck", "--disableTelemetry"]
        return Launch([*tools.azurite(), *options], {"AZURITE_ACCOUNTS": f"{USER}:{self.key}"})

    def is_ready(self) -> bool:
        return "successfully listens" in self.log.read_text(errors="replace")


class TemporalUI(Server):
    name = "ui"
    usual_ports: ClassVar = {"main": 8234}
    backend = ""

    def prepare(self) -> Launch:
        config = {"temporalGrpcAddress": self.backend, "host": HOST, "port": self.ports["main"]}
        config |= {"enableUi": True, "notifyOnNewVersion": False, "disableNewsFetch": True}
        (self.folder / "base.yaml").write_text(json.dumps(config))
        return Launch([tools.temporal_ui(), "--root", self.folder, "--config", ".", "start"])

    def is_ready(self) -> bool:
        return answers(self.url)


class Postgres(Unprivileged):
    name = "postgres"
    usual_ports: ClassVar = {"main": 5432}

    def prepare(self) -> Launch:
        programs, user = tools.conda_prefix(tools.POSTGRES) / "bin", self.user
        data = self.work_dir
        if not (data / "PG_VERSION").exists():
            data.mkdir(0o700)
            if user:
                shutil.chown(data, user)
            initdb: list[str | Path] = [
                programs / "initdb",
                "-U",
                USER,
                "-A",
                "trust",
                "-E",
                "UTF8",
                data,
            ]
            subprocess.run(initdb, user=user, cwd="/", check=True, capture_output=True)
        self.log.unlink(missing_ok=True)
        options = ["-h", HOST, "-p", str(self.ports["main"]), "-k", "", "-F"]
        return Launch([programs / "postgres", "-D", data, *options], user=user)

    def is_ready(self) -> bool:
        return "ready to accept connections" in self.log.read_text(errors="replace")
