"""`doctor` and `config`."""

import json
import shutil
from datetime import timedelta

import grpc
import minio
import pytest
from minio.commonconfig import ENABLED, Filter
from minio.lifecycleconfig import Expiration, LifecycleConfig, Rule
from minio.versioningconfig import VersioningConfig

from dev.proxy import temporal_proxy
from dev.stack.server import free_port
from dev.stack.servers import PASSWORD, USER
from histvault.doctor import checks as frame
from histvault.doctor import examine
from histvault.model.times import now
from histvault.settings import load_settings
from histvault.temporal.connection import load_connection
from tests.storage.test_released import RELEASED
from tests.support import objects_in


async def problems(site, role, **settings):
    checks = frame.Checks(lambda _: None)
    with site.environment():
        await examine(checks, role, load_settings(**settings), load_connection)
    found = [each for each in checks.done if each.result == "problem"]
    return {f"{each.subject}, {each.name}": f"{each.detail} {each.remedy}" for each in found}


async def test_a_sound_deployment_passes_and_is_left_as_it_was(site, shop):
    site.env["TEMPORAL_NAMESPACE"] = shop.namespace
    role = "produce" if site.is_cluster else "archive"
    assert await problems(site, role) == {}
    assert not (site.folder / "data").exists()
    assert "Catalog, open" in await problems(site, "read")
    await site.archive(shop.namespace)
    before = await objects_in(await site.store()), await site.records()
    report = await site.json("doctor")
    assert (report["role"], report["ok"]) == (role, True)
    passed = {each["name"] for each in report["checks"] if each["result"] == "ok"}
    assert {"put", "put-if-absent", "delete", "write", "retention", "read histories"} <= passed
    assert (await objects_in(await site.store()), await site.records()) == before


async def test_an_earlier_releases_archive_is_not_converted(embedded, shop):
    def files():
        return {path: path.read_bytes() for path in embedded.folder.rglob("*") if path.is_file()}

    shutil.copytree(RELEASED / "two_stores_sqlite", embedded.folder, dirs_exist_ok=True)
    embedded.env["HISTVAULT_CONFIG"], before = str(embedded.folder / "config.toml"), files()
    assert await problems(embedded, "archive", namespaces=[shop.namespace]) == {}
    assert files() == before


async def test_each_problem_is_named_and_the_rest_is_still_checked(embedded, stack, shop):
    async def deny_histories(call):
        if call.method == "GetWorkflowExecutionHistory":
            await call.context.abort(grpc.StatusCode.PERMISSION_DENIED, "Request unauthorized.")
        return await call.forward()

    (embedded.folder / "file").touch()
    embedded.configure('store = "file/store"\n[[rules]]\nkeep = "soon"')
    async with temporal_proxy(stack.temporal.address, deny_histories) as address:
        done = await embedded.run(
            "doctor", "--address", address, "-n", "nope", "-n", shop.namespace, code=1
        )
    lines = [line for line in done.out.splitlines() if line.startswith("PROBLEM")]
    expected = [
        "'soon'",
        "Store default",
        "no namespace 'nope'",
        "Request unauthorized. Check the key",
    ]
    assert all(text in line for text, line in zip(expected, lines, strict=True)), lines
    assert "list runs: 100 closed" in done.out


async def test_a_lifecycle_rule_and_a_wrong_clock_are_problems(cluster, stack, shop, monkeypatch):
    s3 = minio.Minio(stack.minio.address, access_key=USER, secret_key=PASSWORD, secure=False)
    s3.make_bucket(bucket := cluster.env["HISTVAULT_INDEX"])
    s3.set_bucket_versioning(bucket, VersioningConfig(ENABLED))
    rules = [
        Rule(
            ENABLED, rule_id=name, rule_filter=Filter(prefix=prefix), expiration=Expiration(days=9)
        )
        for name, prefix in (("logs", "logs/"), ("old-runs", "namespace=shop/"))
    ]
    s3.set_bucket_lifecycle(bucket, LifecycleConfig(rules))
    monkeypatch.setattr(frame, "now", lambda: now() + timedelta(minutes=5))
    found = await problems(cluster, "archive", namespaces=[shop.namespace])
    assert found.keys() == {"Store default, lifecycle", "Store default, clock"}
    assert (
        "'old-runs' deletes" in (said := found["Store default, lifecycle"]) and "logs" not in said
    )
    assert "ahead of" in found["Store default, clock"]
    assert not list(s3.list_objects(bucket, recursive=True, include_version=True))


async def test_what_a_server_relies_on(embedded, shop, codec_server):
    await embedded.archive(shop.namespace)
    sound = {"codec_endpoint": codec_server, "upstream": embedded.stack.temporal.address}
    assert await problems(embedded, "serve", **sound) == {}
    nowhere = f"127.0.0.1:{free_port()}"
    found = await problems(embedded, "serve", codec_endpoint=f"http://{nowhere}", upstream=nowhere)
    assert found.keys() == {"Codec server, decode", "Serving, upstream"}
    assert (
        "needs authentication"
        in (await problems(embedded, "serve", host="0.0.0.0"))["Serving, access"]
    )


@pytest.mark.parametrize("output", ["text", "json"])
async def test_config_tells_where_each_setting_came_from_and_no_secret(embedded, output):
    embedded.configure("""
        batch_size = 7
        concurrency = 7
        catalog = "https://a:hunter2@x@one:9200, https://b:hunter2/@two:9200"
        tokens = [{name = "a", token = "hunter2-hunter2-hunter2", permissions = []}]
        run_logs = [{name = "a", url = "postgresql://me:hunter2@db/x?sslpassword=hunter2&a=b"}]""")
    env = {
        "HISTVAULT_CONCURRENCY": "8",
        "HISTVAULT_KAFKA_PASSWORD": "hunter2",
        "TEMPORAL_API_KEY": "hunter2",
    }
    done = await embedded.run(
        "config", "--max-rps=9", "--codec-auth=hunter2", "-o", output, env=env
    )
    assert "hunter2" not in done.out and "one:9200" in done.out and "@db/x" in done.out
    if output == "json":
        told = {each["name"]: (each["value"], each["from"]) for each in json.loads(done.out)}
        assert told["batch_size"] == (7, str(embedded.folder / "config.toml"))
        assert told["concurrency"] == (8, "HISTVAULT_CONCURRENCY")
        assert (told["max_rps"], told["max_attempts"]) == ((9, "flag"), (10, "default"))
        assert told["temporal.api_key"] == ("***", "TEMPORAL_API_KEY")


async def test_config_fails_on_a_field_that_could_never_work(embedded):
    embedded.configure('fields = [{name = "my field", type = "Int", path = "result"}]')
    done = await embedded.run("config", code=2)
    assert "my field" in done.out and "a name is a letter" in done.err


async def test_the_shell_completes_commands_and_choices(embedded):
    for words, expected in (("histvault doct", "doctor"), ("histvault doctor --role c", "consume")):
        env = {"COMP_WORDS": words, "COMP_CWORD": str(words.count(" "))}
        done = await embedded.run(env=env | {"_HISTVAULT_COMPLETE": "bash_complete"})
        assert done.out == f"plain,{expected}\n"
