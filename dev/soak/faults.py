"""The processes under test, and all that goes wrong for them."""

import asyncio
import json
import random
import signal
import subprocess
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

from grpc import StatusCode
from minio.credentials.providers import StaticProvider
from minio.minioadmin import MinioAdmin

from dev.processes import HISTVAULT, Service, clean_env, eventually
from dev.proxy import Call
from dev.stack import Stack
from dev.stack.server import Server
from dev.stack.servers import PASSWORD, USER
from histvault.kafka import Kafka
from histvault.settings import Settings
from histvault.storage.catalogs.opensearch_client import OpenSearchClient

# Longer than the group's session timeout, so that a paused consumer is rebalanced away.
_PAUSE_SECONDS = 20
_TROUBLE_SECONDS = 10
_START_SECONDS = 300
# Temporal never hands out the history of a workflow whose id has this in it.
ALWAYS_FAILING = "always-failing"


class Cluster:
    """A producer, two consumers and a copier, with a bucket user whose rights can be changed."""

    def __init__(self, stack: Stack, name: str, folder: Path, seed: int) -> None:
        self.stack, self.name, self.folder = stack, name, folder
        self.copy = folder.resolve() / "copy"
        self.env = stack.env(name) | {
            "AWS_ACCESS_KEY_ID": name,
            "HISTVAULT_DATA_DIR": str(folder.resolve() / "data"),
            # Compaction runs all the time, so that it meets the faults too.
            "HISTVAULT_COMPACT_PAUSE_SECONDS": "5",
            "HISTVAULT_FRESHNESS_SECONDS": "1",
        }
        self.services: dict[str, Service] = {}
        self.crashes: list[str] = []
        self._chance, self._is_throttling = random.Random(seed), False
        self._roles = {
            "producer": ["produce", "-n", name],
            "consumer-1": ["consume"],
            "consumer-2": ["consume"],
            "copier": ["copy", "--follow", "--to", str(self.copy)],
        }
        self._admin = MinioAdmin(
            endpoint=stack.minio.address, credentials=StaticProvider(USER, PASSWORD), secure=False
        )
        self.faults: dict[str, Callable[[], Awaitable[None]]] = {
            "consumer killed": lambda: self._kill(self._a_consumer()),
            "producer killed": lambda: self._kill("producer"),
            "Temporal throttles": self._throttle,
            "index deleted": self._delete_index,
            "consumer hangs through a rebalance": lambda: self._hang_service(self._a_consumer()),
            "Kafka killed": lambda: self._restart(stack.kafka),
            "deletes refused": self._refuse_deletes,
            "MinIO killed": lambda: self._restart(stack.minio),
            "OpenSearch hangs": lambda: self._hang(stack.opensearch),
            "topic deleted": self._delete_topic,
            "MinIO hangs": lambda: self._hang(stack.minio),
            "copier killed": lambda: self._kill("copier"),
            "Kafka hangs": lambda: self._hang(stack.kafka),
            "OpenSearch killed": lambda: self._restart(stack.opensearch),
        }

    async def intercept(self, call: Call) -> bytes:
        """For the proxy in front of Temporal."""
        if call.method == "GetWorkflowExecutionHistory":
            if ALWAYS_FAILING.encode() in call.request:
                await call.context.abort(StatusCode.UNAVAILABLE, "shard status unknown")
            if self._is_throttling:
                await call.context.abort(StatusCode.RESOURCE_EXHAUSTED, "rate limit exceeded")
        return await call.forward()

    async def start(self, temporal_address: str) -> None:
        self.env["TEMPORAL_ADDRESS"] = temporal_address
        self._admin.user_add(self.name, PASSWORD)
        self._deny()
        self._admin.attach_policy([self.name], user=self.name)
        for role in self._roles:
            await self._start(role)

    async def restart_ended(self, after: str) -> None:
        for role, service in self.services.items():
            if service.process.poll() is not None:
                self.crashes.append(f"{role} ended by itself after: {after}")
                await self._start(role)

    def stop(self) -> None:
        for service in self.services.values():
            service.kill()

    async def command(self, *arguments: str, **env: str) -> subprocess.CompletedProcess[bytes]:
        done = await asyncio.to_thread(
            subprocess.run,
            [*HISTVAULT, *arguments],
            env=clean_env(self.env | env),
            capture_output=True,
        )
        with (self.folder / "commands.log").open("ab") as log:
            log.write(f"$ {json.dumps(arguments)} -> {done.returncode}\n".encode())
            log.write(done.stdout[-2000:] + done.stderr[-2000:])
        if b"Traceback" in done.stderr:
            self.crashes.append(f"{arguments[0]} gave a traceback")
        return done

    def _deny(self, *actions: str) -> None:
        effects = {"Allow": ["s3:*"], "Deny": list(actions)}
        statements = [
            {"Effect": effect, "Action": named, "Resource": ["arn:aws:s3:::*"]}
            for effect, named in effects.items()
            if named
        ]
        self._admin.policy_add(self.name, policy={"Version": "2012-10-17", "Statement": statements})

    def _a_consumer(self) -> str:
        return self._chance.choice(["consumer-1", "consumer-2"])

    async def _start(self, role: str) -> None:
        service = Service(self._roles[role], self.env, self.folder / f"{role}.log")
        self.services[role] = service

        async def has_settled() -> bool:
            return service.process.poll() is not None or await service.health("/readyz")

        await eventually(has_settled, _START_SECONDS, pause=0.5)

    async def _kill(self, role: str) -> None:
        self.services[role].kill()
        await self._start(role)

    async def _hang_service(self, role: str) -> None:
        self.services[role].process.send_signal(signal.SIGSTOP)
        await asyncio.sleep(_PAUSE_SECONDS)
        self.services[role].process.send_signal(signal.SIGCONT)

    async def _hang(self, server: Server) -> None:
        process = server.process
        assert process
        process.suspend()
        try:
            await asyncio.sleep(_TROUBLE_SECONDS)
        finally:
            process.resume()

    async def _throttle(self) -> None:
        self._is_throttling = True
        await asyncio.sleep(_TROUBLE_SECONDS)
        self._is_throttling = False

    async def _refuse_deletes(self) -> None:
        await asyncio.to_thread(self._deny, "s3:DeleteObject")
        await asyncio.sleep(_TROUBLE_SECONDS)
        await asyncio.to_thread(self._deny)

    async def _restart(self, server: Server) -> None:
        def restart() -> None:
            server.stop(grace_seconds=0)
            time.sleep(2)
            server.start()
            server.wait_until_ready()

        await asyncio.to_thread(restart)

    async def _delete_topic(self) -> None:
        kafka = Kafka(Settings(kafka_brokers=[self.stack.kafka.address]))
        async with kafka.admin() as admin:
            await admin.delete_topics([self.env["HISTVAULT_KAFKA_TOPIC"]])

    async def _delete_index(self) -> None:
        client = OpenSearchClient(self.stack.opensearch.url, Settings())
        await client.request("DELETE", f"/{self.name}-records-*")
        await client.close()
        await asyncio.sleep(2)
        if (await self.command("rebuild")).returncode:
            self.crashes.append("rebuild")
