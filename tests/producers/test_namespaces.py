"""Which Temporal namespace a name stands for, and which namespaces a command covers."""

import json
import secrets
from datetime import timedelta

import aiohttp
import pytest
from temporalio.api.operatorservice.v1 import DeleteNamespaceRequest

from dev.processes import eventually
from dev.samples import create_namespace
from dev.stack.servers import Temporal
from histvault.consumers import states
from histvault.model.close_event import CloseEvent
from histvault.model.record import State
from tests.support import about, delete_from_temporal, quick_runs, temporal_says


@pytest.fixture(scope="module")
def elsewhere(tmp_path_factory):
    """A second Temporal cluster."""
    server = Temporal(tmp_path_factory.mktemp("elsewhere"), use_usual_ports=False)
    try:
        server.start()
        server.wait_until_ready()
        yield server.address
    finally:
        server.stop(grace_seconds=0)


@pytest.fixture
async def namesake(elsewhere, client):
    """A namespace of the same name there, with one run."""
    other = await create_namespace(elsewhere, client.namespace, {})
    await quick_runs(other, 1, "elsewhere")
    return other


@pytest.fixture
async def delayed(embedded, client):
    """One run that waits for its delay."""
    embedded.configure(f'[[rules]]\nnamespace = "{client.namespace}"\ndelay = "1d"')
    (key,) = await quick_runs(client, 1)
    await embedded.archive(client.namespace)
    return key


async def test_another_temporal_is_refused_and_the_other_namespaces_go_on(
    embedded, delayed, namesake, elsewhere
):
    own = await create_namespace(elsewhere, f"own-{secrets.token_hex(4)}", {})
    await quick_runs(own, 1)
    there = "--address", elsewhere, "-n", delayed.namespace
    done = await embedded.run(
        "archive", *there, "-n", own.namespace, clock=timedelta(days=2), code=1
    )
    assert "namespace accept" in done.err and "archive_as" in done.err
    for command in (
        ("reconcile",),
        ("archive", "-q", "ExecutionStatus = 'Completed'"),
        ("archive", "-w", "elsewhere-0"),
    ):
        assert "namespace accept" in (await embedded.run(*command, *there, code=1)).err
    async with embedded.archiver(elsewhere) as archiver:
        await archiver.archive([CloseEvent(*delayed, due=True)])
    found = {record.namespace: record.state for record in await embedded.records()}
    assert found == {delayed.namespace: State.PENDING, own.namespace: State.ARCHIVED}


async def test_two_clusters_feed_one_archive_and_each_judges_its_own(
    embedded, delayed, namesake, elsewhere
):
    name = delayed.namespace
    there = {"TEMPORAL_ADDRESS": elsewhere, "HISTVAULT_ARCHIVE_AS": json.dumps({name: "eu"})}
    async with embedded.repo() as repo:
        await repo.catalog.update(
            [delayed.digest], lambda _, record: record.with_archival(due_at=record.close_time)
        )
    with embedded.service("archive", "--follow", "-n", name, **there) as service:
        await service.ready()
        await eventually(lambda: service.metrics().get("archival_workflows_archived_total"))
        assert await service.stop() == 0
    done = await embedded.run("reconcile", "-o", "json", env=there)
    assert [each["namespace"] for each in json.loads(done.out)] == [
        "eu"
    ] and f"Left out: {name}" in done.err
    assert {(r.namespace, r.workflow_id, r.state) for r in await embedded.records()} == {
        (name, delayed.workflow_id, State.PENDING),
        ("eu", "elsewhere-0", State.ARCHIVED),
    }
    await embedded.run("archive", *about(delayed))
    assert await embedded.json("count") == {"count": 2}


async def test_a_namespace_that_has_moved_can_be_accepted(embedded, client, namesake, elsewhere):
    await quick_runs(client, 1)
    await embedded.archive(client.namespace)
    embedded.env["TEMPORAL_ADDRESS"] = elsewhere
    await embedded.run("namespace", "accept", client.namespace, code=2)
    await embedded.run("namespace", "accept", client.namespace, "--yes")
    await embedded.run("archive", "-n", client.namespace)
    assert await embedded.json("count") == {"count": 2}


async def test_a_new_tenant_of_a_name_cannot_read_the_old_ones_runs(embedded, client, stack):
    (key,) = await quick_runs(client, 1)
    await embedded.archive(name := client.namespace)
    await client.operator_service.delete_namespace(DeleteNamespaceRequest(namespace=name))
    await create_namespace(stack.temporal.address, name, {})
    assert "archive_as" in (await embedded.run("archive", "-n", name, code=1)).err
    assert "has taken the name" in (await embedded.run("status", code=1)).err
    tokens = [
        {"name": scope, "token": scope * 2, "permissions": [f"{scope}:read"]}
        for scope in (name, "temporal-system")
    ]
    async with embedded.serving(HISTVAULT_TOKENS=json.dumps(tokens)) as server:
        for token, status in zip(tokens, (403, 200), strict=True):
            headers = {"Authorization": f"Bearer {token['token']}"}
            async with aiohttp.request(
                "GET", f"{server.http}/api/v1/runs", headers=headers
            ) as reply:
                assert reply.status == status and (key.run_id in await reply.text()) == (
                    status == 200
                )
    await embedded.run(
        "archive", "-n", name, env={"HISTVAULT_ARCHIVE_AS": json.dumps({name: "new"})}
    )
    await embedded.run("namespace", "retire", name)
    await embedded.run("status")


async def test_temporal_is_asked_again_before_a_lost_run_is_erased(
    embedded, delayed, client, namesake, elsewhere
):
    async with embedded.repo() as repo:
        await repo.catalog.update([delayed.digest], lambda _, record: states.lost(record))
    erase = "erase", *about(delayed), "--yes"
    assert "Temporal still has it" in (await embedded.run(*erase, code=1)).err
    assert "Nothing was erased" in (await embedded.run(*erase, "--address", elsewhere, code=1)).err
    await delete_from_temporal(client, delayed)
    assert (await embedded.json(*erase))["runs"] == 1


async def test_commands_name_their_scope_and_upkeep_covers_the_archive(embedded, client, shop):
    assert "Namespace: default. Left out: " in (await embedded.run("archive")).err
    await quick_runs(client, 1)
    for namespace in (client.namespace, shop.namespace):
        await embedded.archive(namespace)
    await quick_runs(client, 1, "later")
    missing = {
        each["namespace"]: each["missing"] for each in await embedded.json("reconcile", code=1)
    }
    assert missing == {"default": 0, client.namespace: 1, shop.namespace: 0}
    embedded.configure('[stores]\ncold = "cold"')
    profile = {"TEMPORAL_NAMESPACE": client.namespace}
    assert (
        shop.namespace
        in (await embedded.run("migrate", "--to=cold", "--dry-run", "-n", client.namespace)).err
    )
    assert shop.namespace in (await embedded.run("status", env=profile)).err
    await embedded.run("migrate", "--to=cold", "--yes", env=profile)
    assert {ref.store.id for ref in await embedded.packs()} == {"cold"}


async def test_what_is_not_archived_is_counted(embedded, client, stack):
    await temporal_says(
        stack.temporal.address,
        *("workflow", "start", "-n", client.namespace, "-w", "other", "--type", "T", "-t", "q"),
        *("--search-attribute", 'TemporalNamespaceDivision="Other"'),
    )
    await client.get_workflow_handle("other").terminate()
    await embedded.archive(client.namespace)

    async def is_counted():
        return (await embedded.json("reconcile"))[0]["notCovered"] == 1

    await eventually(is_counted)
