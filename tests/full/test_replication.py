"""Two replicating clusters, and a failover while one of them is archived."""

import asyncio
from datetime import timedelta

from temporalio.api.replication.v1 import ClusterReplicationConfig
from temporalio.client import Client
from temporalio.service import RPCError

from dev.processes import eventually
from dev.proxy import Relay
from dev.samples import create_namespace
from dev.scripted import complete, scripted_run
from dev.stack.full import ReplicatedTemporal
from tests.support import about, temporal_says, wait_until_listed


async def succeeds(call):
    async def attempt():
        try:
            return await call() or True
        except (RPCError, AssertionError):
            return False

    return await eventually(attempt, 120, pause=0.5)


async def test_a_failover_loses_nothing_and_keeps_the_later_ending(site, tmp_path):
    with (
        ReplicatedTemporal(tmp_path, "east", 1).running() as east,
        ReplicatedTemporal(tmp_path, "west", 2).running() as west,
    ):
        async with Relay(east.address) as to_east, Relay(west.address) as to_west:
            for server, other in ((east, to_west), (west, to_east)):
                join = (
                    "operator",
                    "cluster",
                    "upsert",
                    "--enable-connection",
                    "--enable-replication",
                )
                await temporal_says(server.address, *join, "--frontend-address", other.address)
            clusters = [ClusterReplicationConfig(cluster_name=name) for name in ("east", "west")]
            in_east = await succeeds(
                lambda: create_namespace(
                    east.address,
                    "global",
                    {},
                    timedelta(days=1),
                    is_global_namespace=True,
                    clusters=clusters,
                    active_cluster_name="east",
                )
            )
            in_west = await Client.connect(west.address, namespace="global")
            site.env |= {
                "TEMPORAL_ADDRESS": east.address,
                "TEMPORAL_NAMESPACE": "global",
                "HISTVAULT_RECONCILE_PAUSE_SECONDS": "2",
            }

            async def close_runs(client, prefix, count):
                for number in range(count):
                    await scripted_run(client, f"{prefix}-{number}", [[complete()]])

            async def ending():
                records = await site.records()
                found = (
                    each
                    for each in records
                    if each.workflow_id == "twice" and each.state == "ARCHIVED"
                )
                return next(found, None)

            with site.service("archive", "--follow") as service:
                await service.ready()
                await succeeds(lambda: in_west.count_workflows(""))
                twice = await in_east.start_workflow("Waits", id="twice", task_queue="nobody")
                await close_runs(in_east, "before", 20)
                await succeeds(in_west.get_workflow_handle("twice").describe)
                await succeeds(in_west.get_workflow_handle("before-19").describe)

                # Each side now ends the same run in its own way.
                for relay in (to_east, to_west):
                    relay.is_open = False
                    relay.cut()
                await twice.terminate(reason="ended in the east")
                key = (await eventually(ending, pause=0.5)).key
                await temporal_says(
                    west.address,
                    "operator",
                    "namespace",
                    "update",
                    "-n",
                    "global",
                    "--active-cluster",
                    "west",
                )
                await succeeds(lambda: in_west.get_workflow_handle("twice").signal("more"))
                await in_west.get_workflow_handle("twice").terminate(reason="ended in the west")
                await close_runs(in_west, "apart", 10)
                to_east.is_open = to_west.is_open = True
                await close_runs(in_west, "after", 20)

                async def has_caught_up():
                    records = await site.records()
                    is_whole = [each.state for each in records] == ["ARCHIVED"] * 51
                    return (
                        is_whole
                        and "in the west" in (await site.run("show", *about(key), "-o", "json")).out
                    )

                await eventually(has_caught_up, 300, pause=2)
                assert await service.stop() == 0

            await wait_until_listed(in_west, 51)
            for server in (east, west):
                (found,) = await site.json("reconcile", "--address", server.address)
                assert (found["archived"], found["missing"], found["lost"], found["gaps"]) == (
                    51,
                    0,
                    0,
                    [],
                )
            await asyncio.gather(site.run("status"), site.run("verify"))
