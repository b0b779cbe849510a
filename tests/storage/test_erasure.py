"""Erasing what was meant, all of it, and nothing else."""

import json
import secrets
import sqlite3
from contextlib import closing

import minio
from minio.versioningconfig import VersioningConfig
from temporalio.api.common.v1 import Payload
from temporalio.api.failure.v1 import Failure
from temporalio.api.history.v1 import History

from dev.processes import eventually
from dev.scripted import complete, fail, scripted_run
from dev.stack.server import free_port
from dev.stack.servers import PASSWORD, USER
from histvault.model.record import State
from tests.support import (
    about,
    everything_written,
    made_up_history,
    made_up_key,
    store_runs,
    wait_until_listed,
)

DELAY = '[[rules]]\nworkflow_type = "Delayed"\ndelay = "1d"\n'


def as_json(value):
    return Payload(metadata={"encoding": b"json/plain"}, data=json.dumps(value).encode())


async def run_of(client, workflow_id, customer, kind="Order", ending=None, **start):
    before = (await client.count_workflows("CloseTime IS NOT NULL")).count
    key = await scripted_run(
        client,
        workflow_id,
        [[ending or complete()]],
        workflow_type={"name": kind},
        search_attributes={"indexed_fields": {"merchantId": as_json(customer)} if customer else {}},
        **start,
    )
    await wait_until_listed(client, before + 1)
    return key


async def states_of(site):
    return {
        record.workflow_id: record.state for record in await site.records() if record.workflow_id
    }


async def test_no_trace_is_left_in_anything_that_histvault_wrote(site, client, stack):
    if site.is_cluster:
        server = minio.Minio(stack.minio.address, USER, PASSWORD, secure=False)
        server.make_bucket(site.env["HISTVAULT_INDEX"])
        server.set_bucket_versioning(site.env["HISTVAULT_INDEX"], VersioningConfig("Enabled"))
    (others := site.folder / "others").mkdir()
    site.configure(f'[[run_logs]]\nname = "log"\nurl = "sqlite:///{others}/log.db"')
    site.env["TMPDIR"] = str(others)
    await site.run("runlog", "create", "log")
    traces = [f"trace-{secrets.token_hex(4)}" for _ in range(4)]
    await run_of(client, "kept", "C1")
    await site.run("archive", "-n", client.namespace)
    key = await run_of(
        client,
        traces[0],
        traces[1],
        ending=fail(Failure(message=traces[2])),
        input={"payloads": [as_json(traces[3])]},
    )
    await site.run("archive", "-n", client.namespace)
    await site.run("compact", "--yes")
    elsewhere = {"HISTVAULT_DATA_DIR": str(others / "data")}
    if not site.is_cluster:
        elsewhere |= {
            "HISTVAULT_STORE": str(site.folder / "data/store"),
            "HISTVAULT_CATALOG": str(site.folder / "data/catalog.sqlite"),
        }
    following = [("copy", "--to", others / "copy"), ("export", others / "lake", "--payloads")]
    for command in (*following, ("sql", "SELECT 1")):
        await site.run(*command, env=elsewhere)
    written = await everything_written(site, others)
    assert all(each.encode() in written for each in (*traces, key.run_id))

    await site.run(
        "erase",
        "-n",
        key.namespace,
        "-q",
        f"merchantId = '{traces[1]}'",
        "--yes",
        "--reason=Request 12",
    )
    for command in following:
        await site.run(*command, env=elsewhere)
    written = await everything_written(site, others)
    assert [each for each in (*traces, key.run_id) if each.encode() in written] == []
    assert json.loads((await site.run("attest")).out)["erasures"][0]["reason"] == "Request 12"
    with closing(sqlite3.connect(others / "log.db")) as database:
        assert database.execute("SELECT workflow_id FROM workflow_runs").fetchall() == [("kept",)]
    if site.is_cluster:
        assert len(await (await site.store()).old_versions("namespace=")) == 1


async def test_only_flags_say_in_which_namespaces(embedded):
    keys = [made_up_key(1, namespace) for namespace in ("shop", "hr")]
    async with embedded.repo() as repo:
        await store_runs(repo, {key: made_up_history(key) for key in keys})
    erase = "erase", "-q", "WorkflowId = 'made-up-1'", "--yes"
    embedded.configure("all_namespaces = true")
    assert (
        "in 'default', but there are 1 in 'hr', 1 in 'shop'"
        in (await embedded.run(*erase, code=1)).err
    )
    await embedded.run(*erase, env={"HISTVAULT_NAMESPACES": "shop,hr"}, code=2)
    await embedded.run(*erase, "-n", "shpo", code=1)
    assert await embedded.json("count", env={"HISTVAULT_NAMESPACES": "shop"}) == {"count": 1}
    for _ in ("first", "again"):
        await embedded.run(*erase, "-n", "shop")
        await embedded.run("erase", *about(keys[0]), "--yes")
    assert (await embedded.histories()).keys() == {keys[1]}
    assert (await embedded.json(*erase, "-A"))["runs"] == 1


async def test_filters_that_match_more_than_they_seem_to_are_refused(embedded, client):
    await run_of(client, "a", "C1")
    await embedded.archive(client.namespace)
    for query, env, message in (
        ("WorkflowId STARTS_WITH ''", {}, "empty"),
        ("merchantId != ' '", {}, "empty"),
        ("FailureMessage = 'alice@example.com'", {}, "FailureMessage CONTAINS 'alice@example.com'"),
        ("merchantId IS NULL", {"HISTVAULT_INDEX_SEARCH_ATTRIBUTES": "no"}, "do not hold"),
    ):
        assert (
            message
            in (await embedded.run("erase", "-A", "-q", query, "--yes", env=env, code=2)).err
        )


async def test_runs_that_are_not_archived_yet_are_judged_by_temporal(site, client):
    site.configure(DELAY)
    await run_of(client, "archived", "C9")
    await run_of(client, "delayed", "C9", "Delayed")
    await run_of(client, "other", "C1", "Delayed")
    await site.archive(client.namespace)
    await run_of(client, "unscanned", "C9")
    erase = "erase", "-n", client.namespace, "-q"
    assert (await site.json(*erase, "merchantId IS NULL", "--yes"))["runs"] == 0
    await site.run(*erase, "ArchivalState = 'RETRY_EXHAUSTED' AND Lost = true", "--yes")
    assert (await site.json(*erase, "ActivityCount > 0", "--yes", code=1))["unjudged"] == 3
    offline = await site.json(
        *erase, "merchantId = 'C9'", "--dry-run", "--address", f"127.0.0.1:{free_port()}", code=1
    )
    assert ([run["workflowId"] for run in offline["plan"]], offline["unjudged"]) == (
        ["archived"],
        2,
    )
    assert (await site.json(*erase, "merchantId = 'C9'", "--yes"))["runs"] == 3
    await site.archive(client.namespace)
    assert await states_of(site) == {"other": State.PENDING}


async def test_a_hold_keeps_a_waiting_run_that_it_may_cover(site, client):
    site.configure(DELAY)
    key = await run_of(client, "delayed", "C9", "Delayed")
    await site.archive(client.namespace)
    await site.run("hold", "add", "case", "-q", "merchantId = 'C9'", "--reason=x")
    assert "'case'" in (await site.run("erase", *about(key), "--yes", code=1)).err


async def test_the_plan_tells_of_keep_and_of_an_open_run(embedded, client):
    embedded.configure('[[rules]]\nkeep = "7y"')
    key = await run_of(client, "it's", None)
    await embedded.archive(client.namespace)
    await client.start_workflow("Order", id=key.workflow_id, task_queue="nobody")
    said = (
        await embedded.run("erase", "-n", key.namespace, "-w", key.workflow_id, "--dry-run")
    ).err
    assert "until 7y after" in said and "still open" in said


async def test_a_family_goes_whole_and_the_receipt_says_what_stays(site, zoo):
    await site.run("archive", "-n", zoo.namespace, "-n", zoo.other.namespace)
    records = await site.records()
    child = next(
        each
        for each in records
        if each.parent_workflow_id and each.parent_namespace == each.namespace
    )
    parent = "-n", child.namespace, "-w", child.parent_workflow_id, "-r", child.parent_run_id
    assert child.run_id in (await site.run("erase", *parent, "--dry-run")).err
    assert (
        child.run_id
        in (await site.run("erase", *parent, "--family", "--dry-run", "-o", "json")).out
    )
    for linked in (each for each in records if each.previous_run_id or each.reset_base_run_id):
        if not linked.cron_schedule and not linked.parent_workflow_id:
            break
    plan = (await site.json("erase", *about(linked.key), "--family", "--dry-run"))["plan"]
    assert {linked.run_id, linked.previous_run_id or linked.reset_base_run_id} <= {
        run["runId"] for run in plan
    }

    erase = (
        "erase",
        *about(child.key),
        "--family",
        "--yes",
        "--receipt",
        (path := site.folder / "receipt.json"),
    )
    await site.run(*erase)
    receipt = json.loads(path.read_text())
    assert receipt["complete"] and child.run_id in {run["runId"] for run in receipt["erased"]}
    assert any(
        child.parent_run_id in each and "parent's history" in each for each in receipt["outOfReach"]
    )
    assert "receipt cannot be written" in (await site.run(*erase, code=2)).err


async def test_the_receipt_names_a_schedule_and_external_payloads(embedded):
    key, history = made_up_key(1), History.FromString(made_up_history(made_up_key(1)))
    started = history.events[0].workflow_execution_started_event_attributes
    started.input.payloads[0].metadata["messageType"] = (
        b"temporal.api.sdk.v1.ExternalStorageReference"
    )
    started.search_attributes.indexed_fields["TemporalScheduledById"].CopyFrom(as_json("nightly"))
    async with embedded.repo() as repo:
        await store_runs(repo, {key: history.SerializeToString()})
    done = await embedded.run(
        "erase", *about(key), "--yes", "--receipt", embedded.folder / "receipt"
    )
    assert "temporal-sys-scheduler:nightly" in done.err
    assert "external storage" in (embedded.folder / "receipt").read_text()


async def test_a_server_forgets_what_was_erased_from_another_data_folder(cluster):
    key = made_up_key(1)
    async with cluster.repo() as repo:
        await store_runs(repo, {key: made_up_history(key)})
    await cluster.run("sql", "SELECT 1")
    async with cluster.serving():
        await cluster.run("erase", *about(key), "--yes", "--data-dir", cluster.folder / "job")
        await eventually(lambda: not list(cluster.folder.glob("data/tables/**/*.parquet")))
