"""Real Temporal, Kafka, MinIO and OpenSearch on loopback, without Docker."""

import shutil
from pathlib import Path

from dev.stack.server import Server
from dev.stack.servers import PASSWORD, USER, Kafka, MinIO, OpenSearch, Temporal


class Stack:
    def __init__(self, root: Path, *, use_usual_ports: bool = False) -> None:
        self.root = root
        self.opensearch = OpenSearch(root, use_usual_ports=use_usual_ports)
        self.kafka = Kafka(root, use_usual_ports=use_usual_ports)
        self.minio = MinIO(root, use_usual_ports=use_usual_ports)
        self.temporal = Temporal(root, use_usual_ports=use_usual_ports)
        self.servers: list[Server] = [self.opensearch, self.kafka, self.minio, self.temporal]

    def env(self, name: str = "histvault") -> dict[str, str]:
        """The settings of a cluster whose bucket, index, topic and group are called `name`."""
        return {
            "TEMPORAL_ADDRESS": self.temporal.address,
            "OPENSEARCH_URL": self.opensearch.url,
            "AWS_ENDPOINT_URL": self.minio.url,
            "AWS_ACCESS_KEY_ID": USER,
            "AWS_SECRET_ACCESS_KEY": PASSWORD,
            "HISTVAULT_STORE": f"s3://{name}",
            "HISTVAULT_CATALOG": self.opensearch.url,
            "HISTVAULT_INDEX": name,
            "HISTVAULT_KAFKA_BROKERS": self.kafka.address,
            "HISTVAULT_KAFKA_TOPIC": f"{name}-closed",
            "HISTVAULT_KAFKA_GROUP": name,
        }

    def up(self) -> None:
        for server in self.servers:
            server.start()
        for server in self.servers:
            server.wait_until_ready()
        (self.root / "env").write_text("".join(f"{k}={v}\n" for k, v in self.env().items()))

    def down(self, *, grace_seconds: float = 20) -> None:
        for server in self.servers:
            server.stop(grace_seconds=grace_seconds)

    def clean(self) -> None:
        self.down(grace_seconds=0)
        for folder in (self.opensearch.work_dir, self.root):
            shutil.rmtree(folder, ignore_errors=True)
