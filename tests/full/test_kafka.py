"""Kafka with exactly the documented ACLs, and with credentials that are replaced."""

import asyncio
import re

import pytest
import trustme
from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from aiokafka.protocol.admin import CreateAclsRequest

from dev.processes import eventually
from dev.stack.servers import Kafka
from tests.full.documented import PAGE
from tests.support import quick_runs

RESOURCES, OPERATIONS = {"Topic": 2, "Group": 3}, {"Read": 3, "Write": 4, "Describe": 8}
LITERAL = ALLOW = 3
ROLES = ("produce", "consume")


def issue_credentials(broker, folder, password):
    """From its next start, the broker takes these and no others."""
    authority = trustme.CA()
    authority.cert_pem.write_to_path(folder / "clients.pem")
    authority.issue_cert("client").private_key_and_cert_chain_pem.write_to_path(
        folder / "client.pem"
    )
    (folder / "password").write_text(f"{password}\n")
    users = " ".join(f'user_{name}="{password}"' for name in (*ROLES, "stranger"))
    module = "org.apache.kafka.common.security.plain.PlainLoginModule"
    broker.settings = {
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "super.users": "User:ANONYMOUS",
        "ssl.truststore.type": "PEM",
        "ssl.truststore.location": folder / "clients.pem",
        "listener.name.sasl_ssl.ssl.client.auth": "required",
        "listener.name.sasl_ssl.plain.sasl.jaas.config": f"{module} required {users};",
    }


@pytest.fixture
async def broker(cluster, tmp_path):
    broker = Kafka(tmp_path)
    issue_credentials(broker, tmp_path, "first")
    with broker.running():
        admin = AIOKafkaAdminClient(bootstrap_servers=broker.address)
        await admin.start()
        names = ("histvault-closed", "histvault-closed-dead-letters")
        await admin.create_topics([NewTopic(name, 2, 1) for name in names])
        for who, kind, name, operation in re.findall(
            r"\| `(\w+)` \| (Topic|Group) `(.*)` \| (\w+) \|", PAGE
        ):
            await admin._send_request(
                CreateAclsRequest(
                    RESOURCES[kind], name, LITERAL, f"User:{who}", "*", OPERATIONS[operation], ALLOW
                )
            )
        await admin.close()
        settings = {
            "BROKERS": f"127.0.0.1:{broker.ports['secure']}",
            "TOPIC": "histvault-closed",
            "GROUP": "histvault",
            "CA_FILE": broker.ca_file,
            "CERT_FILE": tmp_path / "client.pem",
            "SASL_MECHANISM": "PLAIN",
            "PASSWORD_FILE": tmp_path / "password",
        }
        cluster.env |= {f"HISTVAULT_KAFKA_{name}": str(value) for name, value in settings.items()}
        yield broker


def user(name):
    return {"HISTVAULT_KAFKA_USERNAME": name}


async def test_the_documented_acls_suffice_and_new_credentials_are_taken_up(
    broker, cluster, client, tmp_path
):
    async def has_archived(count):
        async def check():
            return sum(each.state == "ARCHIVED" for each in await cluster.records()) == count

        await eventually(check, 180, pause=1)

    cluster.env["TEMPORAL_NAMESPACE"] = client.namespace
    with (
        cluster.service("produce", **user("produce")) as producer,
        cluster.service("consume", **user("consume")) as consumer,
    ):
        await producer.ready(), await consumer.ready()
        await quick_runs(client, 3)
        await has_archived(3)
        for role in ROLES:
            assert (
                "unchecked" not in (await cluster.run("doctor", "--role", role, env=user(role))).out
            )
        await asyncio.to_thread(broker.stop)
        (new := tmp_path / "new").mkdir()
        issue_credentials(broker, new, "second")
        await asyncio.to_thread(lambda: (broker.start(), broker.wait_until_ready()))
        for name, refusal in (
            ("client.pem", "refuses the certificate"),
            ("password", "Invalid username or password"),
        ):
            await eventually(lambda: refusal in consumer.log.read_text(), 90)  # noqa: B023
            assert not await consumer.health("/readyz")
            (new / name).replace(tmp_path / name)
        await quick_runs(client, 3, "later")
        await has_archived(6)
        for service in (producer, consumer):
            assert service.logged("new credentials for Kafka") and await service.stop() == 0


async def test_what_is_refused_is_named(broker, cluster, client, tmp_path):
    cluster.env["TEMPORAL_NAMESPACE"] = client.namespace
    said = (await cluster.run("doctor", "--role=consume", env=user("produce"), code=1)).out
    assert "write to histvault-closed-dead-letters" in said and "join the group histvault" in said
    assert (
        "GroupAuthorizationFailed"
        in (await cluster.run("consume", env=user("produce"), code=1)).err
    )
    assert (
        "uthorization failed" in (await cluster.run("produce", env=user("stranger"), code=None)).err
    )
    (tmp_path / "password").write_text("wrong")
    assert (
        "Invalid username or password"
        in (await cluster.run("produce", env=user("produce"), code=1)).err
    )
