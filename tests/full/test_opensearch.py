"""OpenSearch with enforced zones, segment replication and a lost node; and the documented roles."""

import asyncio
import json
import shutil
from contextlib import ExitStack, asynccontextmanager
from fnmatch import fnmatchcase

import aiohttp
import httpx
import pytest
import yaml
from aiohttp import web

from dev.processes import eventually
from dev.stack.servers import OpenSearch
from histvault.filters.tree import all_of
from tests.full.documented import block_under
from tests.support import (
    about,
    delete_from_temporal,
    made_up_history,
    made_up_key,
    quick_runs,
    serving,
    store_runs,
)


@pytest.fixture
def nodes(tmp_path):
    """Only the first can manage the cluster, so the second can be spared."""
    first, second = nodes = [OpenSearch(tmp_path / zone) for zone in "ab"]
    for node, zone in zip(nodes, "ab", strict=True):
        node.settings = {
            "discovery.type": "zen",
            "discovery.seed_hosts": f"127.0.0.1:{first.ports['transport']}",
            "cluster.initial_cluster_manager_nodes": "a",
            "node.name": zone,
            "node.attr.zone": zone,
            "cluster.indices.replication.strategy": "SEGMENT",
            "cluster.routing.allocation.awareness.attributes": "zone",
            "cluster.routing.allocation.awareness.force.zone.values": "a,b,c",
            "cluster.routing.allocation.awareness.balance": "true",
        }
    second.settings["node.roles"] = "data"
    with ExitStack() as running:
        for node in nodes:
            running.callback(shutil.rmtree, node.work_dir, ignore_errors=True)
            running.enter_context(node.running())
        yield nodes


async def test_two_nodes_of_which_one_goes_away(nodes, cluster, client):
    first, second = nodes
    cluster.env["HISTVAULT_CATALOG"] = f"{second.url},{first.url}"
    http = httpx.Client(base_url=first.url, timeout=120)

    def keep_off(node):
        setting = {"cluster.routing.allocation.exclude._name": node}
        http.put("/_cluster/settings", json={"persistent": setting}).raise_for_status()

    def shards():
        listed = http.get("/_cat/shards", params={"format": "json"}).json()
        return sorted(
            (each["prirep"], each["node"]) for each in listed if each["state"] == "STARTED"
        )

    # The primaries start on the node that will go.
    keep_off("a")
    await quick_runs(client, 5)
    await cluster.archive(client.namespace)
    keep_off(None)
    await eventually(lambda: shards() == [("p", "b")] * 2 + [("r", "a")] * 2)

    async with cluster.repo() as repo:
        for count in range(6, 26):
            await store_runs(repo, {(key := made_up_key(count)): made_up_history(key)})
            assert [await repo.catalog.count(all_of()) for _ in range(4)] == [count] * 4

    with cluster.service("archive", "--follow", "-n", client.namespace) as service:
        await service.ready()
        closing = asyncio.create_task(quick_runs(client, 40, "during"))
        await asyncio.to_thread(second.stop, grace_seconds=0)
        await closing

        async def all_are_archived():
            return (await cluster.json("count", "-A"))["count"] == 65

        await eventually(all_are_archived, 120)
        assert await service.stop() == 0
    assert (await cluster.json("verify"))["runs"] == 65
    assert shards() == [("p", "a")] * 2


def actions_of(method, path, body):
    """What the security plugin would check: on the cluster, and on the index."""
    match method, path.split("/")[2:]:
        case _, ["scroll"]:
            return ["indices:data/read/scroll"], []
        case "PUT", []:
            return [], ["indices:admin/create", "indices:admin/aliases"]
        case _, ["_mapping"]:
            return [], [
                "indices:admin/mappings/get" if method == "GET" else "indices:admin/mapping/put"
            ]
        case _, ["_mget"]:
            return ["indices:data/read/mget"], ["indices:data/read/mget[shard]"]
        case _, ["_search"]:
            return [], ["indices:data/read/search"]
        case _, ["_refresh"]:
            return [], ["indices:admin/refresh", "indices:admin/refresh[s]"]
        case _, ["_stats", *_]:
            return [], ["indices:monitor/stats"]
        case _, ["_bulk"]:
            kind = "delete" if "delete" in json.loads(body.splitlines()[0]) else "index"
            return ["indices:data/write/bulk"], [
                "indices:data/write/bulk[s]",
                f"indices:data/write/{kind}",
            ]
    return [f"unknown: {method} {path}"], []


@asynccontextmanager
async def enforcing(url, heading, index, *more):
    role = yaml.safe_load(block_under(heading))
    (on_indices,) = role["index_permissions"]
    patterns = [each.replace("histvault", index) for each in on_indices["index_patterns"]]

    async def handle(request):
        on_cluster, on_index = actions_of(
            request.method, request.path, body := await request.read()
        )
        is_own = any(fnmatchcase(request.path.split("/")[1], each) for each in patterns)
        allowed = [*on_indices["allowed_actions"], *more] * is_own
        missing = [each for each in on_cluster if each not in role["cluster_permissions"]]
        missing += [each for each in on_index if not any(fnmatchcase(each, one) for one in allowed)]
        if missing:
            error = {"type": "security_exception", "reason": f"no permissions for [{missing[0]}]"}
            return web.json_response({"error": error}, status=403)
        headers = {"Content-Type": "application/json"}
        async with session.request(
            request.method, url + request.raw_path, data=body or None, headers=headers
        ) as reply:
            return web.Response(status=reply.status, body=await reply.read(), headers=headers)

    async with aiohttp.ClientSession() as session, serving(handle) as address:
        yield {"HISTVAULT_CATALOG": address}


async def test_the_documented_roles_suffice(cluster, stack, client):
    url, index = stack.opensearch.url, cluster.env["HISTVAULT_INDEX"]
    cluster.env["TEMPORAL_NAMESPACE"] = client.namespace
    (erased,) = await quick_runs(client, 1)
    async with (
        enforcing(
            url, "A writer's role", index, "indices:admin/create", "indices:admin/aliases"
        ) as creator,
        enforcing(url, "A writer's role", index) as writer,
        enforcing(url, "A reader's role", index) as reader,
    ):
        assert "[indices:admin/create]" in (await cluster.run("archive", env=writer, code=1)).err
        await cluster.run("archive", env=creator)
        (kept,) = await quick_runs(client, 1, "later")
        await delete_from_temporal(client, erased)
        for command in (
            ["doctor"],
            ["archive"],
            ["erase", *about(erased), "--yes"],
            ["compact", "--yes"],
            ["verify"],
        ):
            await cluster.run(*command, env=writer)
        for command in (
            ["doctor", "--role=read"],
            ["list"],
            ["show", *about(kept)],
            ["status"],
            ["report", "workflow-types"],
        ):
            await cluster.run(*command, env=reader)
        assert "[indices:data/write/bulk]" in (await cluster.run("doctor", env=reader, code=1)).out
