"""MinIO with exactly the documented policies, with versioning, Object Lock and a KMS key."""

import base64
import json
import secrets

import minio
import pytest
from minio.commonconfig import COMPLIANCE, ENABLED
from minio.credentials import StaticProvider
from minio.objectlockconfig import DAYS, ObjectLockConfig
from minio.versioningconfig import VersioningConfig

from dev.stack.servers import PASSWORD, USER, MinIO
from tests.full.documented import block_under
from tests.support import about, delete_from_temporal, quick_runs


@pytest.fixture
def server(tmp_path):
    server = MinIO(tmp_path)
    server.settings["KMS_SECRET_KEY"] = f"own:{base64.b64encode(secrets.token_bytes(32)).decode()}"
    with server.running():
        server.s3 = minio.Minio(server.address, access_key=USER, secret_key=PASSWORD, secure=False)
        yield server


def user_with(server, name, heading, *statements):
    policy = json.loads(block_under(heading))
    policy["Statement"] += statements
    owner = StaticProvider(USER, PASSWORD)
    admin = minio.MinioAdmin(endpoint=server.address, credentials=owner, secure=False)
    admin.user_add(name, PASSWORD)
    admin.policy_add(name, policy=policy)
    admin.policy_set(name, user=name)
    return {
        "AWS_ENDPOINT_URL": server.url,
        "AWS_ACCESS_KEY_ID": name,
        "AWS_SECRET_ACCESS_KEY": PASSWORD,
        "HISTVAULT_STORE": "s3://archive/temporal",
    }


def versions(server):
    listed = server.s3.list_objects("archive", recursive=True, include_version=True)
    return {
        (each.object_name, each.version_id)
        for each in listed
        if not each.is_delete_marker or "doctor" in each.object_name
    }


@pytest.mark.parametrize("bucket", ["plain", "versioned", "locked"])
async def test_the_documented_policies_suffice(server, embedded, client, bucket):
    server.s3.make_bucket("archive", object_lock=bucket == "locked")
    if bucket == "locked":
        server.s3.set_object_lock_config("archive", ObjectLockConfig(COMPLIANCE, 1, DAYS))
    elif bucket == "versioned":
        server.s3.set_bucket_versioning("archive", VersioningConfig(ENABLED))
    reader = user_with(server, "reader", "A reader's policy")
    embedded.env |= user_with(server, "writer", "A writer's policy")
    embedded.env["TEMPORAL_NAMESPACE"] = client.namespace
    await embedded.run("doctor")
    assert not versions(server)

    erased, kept = await quick_runs(client, 2)
    await embedded.run("archive")
    (first_pack,) = (name for name, _ in versions(server) if name.endswith(".pb.zst"))
    before = versions(server)
    report = await embedded.run("doctor")
    assert ("Object Lock keeps" in report.out) == (bucket == "locked") and versions(
        server
    ) == before
    await embedded.run("export", "s3://archive/temporal/tables")
    await delete_from_temporal(client, erased)
    done = await embedded.run("erase", *about(erased), "--yes", code=None)
    is_kept = first_pack in {name for name, _ in versions(server)}
    assert is_kept == bool(done.returncode) == (bucket == "locked"), done.err
    assert (await embedded.json("verify", code=None))["runs"] == 1

    await embedded.run("show", *about(kept), env=reader)
    await embedded.run("doctor", "--role=read", env=reader)
    assert "Access Denied" in (await embedded.run("doctor", env=reader, code=1)).out
    await quick_runs(client, 1, "later")
    refused = await embedded.run("archive", env=reader, code=1)
    assert "cannot put" in refused.err and "AccessDenied" in refused.err


async def test_a_policy_that_demands_a_kms_key(server, embedded, client):
    server.s3.make_bucket("archive")
    demand = {
        "Effect": "Deny",
        "Action": ["s3:PutObject"],
        "Resource": ["arn:aws:s3:::archive/*"],
        "Condition": {"StringNotEquals": {"s3:x-amz-server-side-encryption-aws-kms-key-id": "own"}},
    }
    embedded.env |= user_with(server, "writer", "A writer's policy", demand)
    (key,) = await quick_runs(client, 1)
    assert "kms_key" in (await embedded.run("doctor", "-n", client.namespace, code=1)).out
    embedded.env["HISTVAULT_STORE"] += "?kms_key=own"
    await embedded.run("archive", "-n", client.namespace)
    await embedded.run("show", *about(key))
    found = (server.s3.stat_object("archive", name).metadata for name, _ in versions(server))
    assert {each["x-amz-server-side-encryption"] for each in found} == {"aws:kms"}
