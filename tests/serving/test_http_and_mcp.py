import asyncio
import json
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import httpx
import pytest
from mcp import Client, StdioServerParameters
from temporalio.api.history.v1 import History

from dev.processes import HISTVAULT, clean_env, eventually
from dev.scripted import complete, marker, scripted_run
from histvault.runtime.tasks import cancel_all
from histvault.serving.context import ServerContext
from histvault.serving.mcp_tools import MAX_ANSWER_CHARACTERS
from histvault.serving.server import _http_listener, build_app
from histvault.temporal.connection import Connection
from tests.support import quick_runs
from tests.zoo import AWKWARD_IDS, EXACT_NUMBERS, SECRET


@pytest.fixture
async def get(zoo_server, zoo):
    async with httpx.AsyncClient(base_url=f"{zoo_server.http}/api/v1") as http:

        async def get(path, status=200, **params):
            reply = await http.get(path, params={"namespace": zoo.namespace, **params})
            assert reply.status_code == status, reply.text
            return reply.json() if "json" in reply.headers["content-type"] else reply.content

        yield get


async def test_the_api_gives_what_the_command_line_gives(get, zoo_site, zoo):
    runs, cursor = [], {}
    while cursor is not None:
        page = await get("/runs", limit=7, **cursor)
        runs, cursor = runs + page["runs"], page["nextCursor"] and {"cursor": page["nextCursor"]}
    which = ("-n", zoo.namespace)
    assert runs == await zoo_site.json("list", *which)
    assert await get("/count", query="GROUP BY WorkflowType") == await zoo_site.json(
        "count", *which, "-q", "GROUP BY WorkflowType"
    )
    assert await get("/fields") == await zoo_site.json("fields", *which)
    assert (await get("/status"))[0]["runs"]["ARCHIVED"] == len(runs)
    for path, command in (
        ("/run", "describe"),
        ("/run/history", "show"),
        ("/run/explanation", "explain"),
    ):
        assert await get(path, workflowId="parent") == await zoo_site.json(
            command, *which, "-w", "parent"
        )


async def test_any_workflow_id_works(get):
    assert [
        (await get("/run", workflowId=name))["workflowId"] for name in AWKWARD_IDS
    ] == AWKWARD_IDS


async def test_histories_by_range_failures_and_as_protobuf(get):
    async def ids(**params):
        as_json = [
            int(each["eventId"])
            for each in (await get("/run/history", workflowId="failed", **params))["events"]
        ]
        as_proto = History.FromString(
            await get("/run/history", workflowId="failed", format="proto", **params)
        )
        assert as_json == [event.event_id for event in as_proto.events]
        return as_json

    assert await ids(fromEvent=3, toEvent=5) == [3, 4, 5]
    assert await ids(last=2) == [10, 11] and await ids(failuresOnly=True) == [7, 11]
    assert await ids(fromEvent=99) == await ids(fromEvent=5, toEvent=3) == []
    assert SECRET.encode() in await get(
        "/run/history", workflowId="encrypted", format="proto", decode=True
    )
    assert SECRET.encode() not in await get("/run/history", workflowId="encrypted", format="proto")


async def test_errors_name_their_cause(get):
    assert "position 1" in (await get("/runs", 400, query="Nope = 1"))["error"]
    assert "cursor" in (await get("/runs", 400, cursor="abc"))["error"]
    assert "limit" in (await get("/runs", 400, limit=0))["error"]
    assert "nobody" in (await get("/run", 404, workflowId="nobody"))["error"]


async def test_close_events_are_taken(site, client):
    (key,) = await quick_runs(client, 1)
    event = {"namespace": key.namespace, "workflowId": key.workflow_id, "runId": key.run_id}
    async with site.repo():
        pass
    async with (
        site.serving() as server,
        httpx.AsyncClient(base_url=server.http, timeout=60) as http,
    ):
        assert (
            await http.post("/api/v1/close-events", json={**event, "runId": "7"})
        ).status_code == 400
        assert (
            await http.post("/api/v1/close-events", content=b" " * 5_000_000)
        ).status_code == 400
        with site.service("consume") if site.is_cluster else nullcontext():
            reply = await http.post("/api/v1/close-events?wait=40", json=[event])
    assert (reply.status_code, reply.json()) == (202, [{"runId": key.run_id, "state": "ARCHIVED"}])


async def test_schemathesis_finds_no_fault(zoo_site, tmp_path):
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    async with zoo_site.serving() as server:
        command = [
            Path(sys.executable).with_name("schemathesis"),
            "run",
            f"{server.http}/openapi.json",
        ]
        options = [
            "--checks",
            checks,
            "-n",
            "25",
            "--seed",
            "1",
            "--phases",
            "fuzzing",
        ]
        done = await asyncio.to_thread(
            subprocess.run, command + options, cwd=tmp_path, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout[-3000:]


@pytest.fixture(params=["http", "stdio"])
def mcp_target(request, zoo_server, zoo_site):
    if request.param == "http":
        return f"{zoo_server.http}/mcp"
    return StdioServerParameters(
        command=HISTVAULT[0], args=[*HISTVAULT[1:], "mcp"], env=clean_env(zoo_site.env)
    )


async def ask(client, tool, **arguments):
    result = await client.call_tool(tool, arguments)
    assert not result.is_error, result.content
    assert len(result.content[0].text) <= MAX_ANSWER_CHARACTERS
    return json.loads(result.content[0].text)


async def test_mcp_tools(mcp_target, zoo):
    run = {"namespace": zoo.namespace, "workflow_id": "failed"}
    async with Client(mcp_target) as client:
        tools = (await client.list_tools()).tools
        assert {"search", "count", "describe", "explain", "events", "fields"} <= {
            tool.name for tool in tools
        }
        assert all(tool.annotations.read_only_hint for tool in tools)
        found = await ask(client, "search", query="FailedActivityType = 'charge'", limit=2)
        rest = await ask(
            client, "search", query="FailedActivityType = 'charge'", cursor=found["nextCursor"]
        )
        assert (
            len(found["runs"] + rest["runs"])
            == (await ask(client, "count", query="ActivityId = 'pay-1'"))["count"]
        )
        assert (await ask(client, "describe", **run))["status"] == "FAILED"
        assert "BankRefusal" in (await ask(client, "explain", **run))["summary"]
        assert "Tier" in {field["name"] for field in (await ask(client, "fields"))["fields"]}
        first = (await ask(client, "events", **run | {"workflow_id": "numbers"}, to_event=1))[
            "events"
        ][0]
        assert first["workflowExecutionStartedEventAttributes"]["input"]["payloads"] == [
            EXACT_NUMBERS.decode()
        ]
        refused = await client.call_tool("search", {"query": "WorkflowId LIKE 'a'"})
        assert refused.is_error and "STARTS_WITH" in refused.content[0].text


async def test_mcp_says_when_it_cuts(embedded, client):
    big = {
        "payloads": [{"metadata": {"encoding": b"json/plain"}, "data": b'"%b"' % (b"x" * 100_000)}]
    }
    key = await scripted_run(client, "wordy", [[marker()] * 300, [complete()]], input=big)
    await embedded.run("archive", "-n", key.namespace, "-w", key.workflow_id)
    async with embedded.serving() as server, Client(f"{server.http}/mcp") as mcp:
        answer = await ask(mcp, "events", namespace=key.namespace, workflow_id="wordy")
    assert f"from_event {len(answer['events']) + 1}" in answer["cut"] and "more characters]" in str(
        answer["events"][0]
    )


async def test_a_fault_in_a_request_is_logged_and_not_shown(embedded, monkeypatch):
    log = mock.Mock()
    monkeypatch.setattr("histvault.serving.server.log", log)
    async with embedded.repo(allow_other_accounts=True) as repo:
        context = ServerContext(repo.settings, Connection(embedded.stack.temporal.address))
        monkeypatch.setattr(context, "archive_for", mock.Mock(side_effect=KeyError("inner")))
        transport = httpx.ASGITransport(build_app(context), raise_app_exceptions=False)
        async with httpx.AsyncClient(transport=transport) as http:
            reply = await http.get("http://127.0.0.1/api/v1/count")
    assert reply.status_code == 500 and "inner" not in reply.json()["error"]
    assert log.error.call_args.kwargs["exc_info"].args == ("inner",)


async def test_a_search_is_cancelled_when_its_client_leaves(embedded, monkeypatch):
    began, ended = asyncio.Event(), asyncio.Event()

    async def endless(*_):
        began.set()
        try:
            await asyncio.Future()
        finally:
            ended.set()

    monkeypatch.setattr("histvault.retrieval.archive.Archive.count", endless)
    async with embedded.repo(http_port=0) as repo:
        context = ServerContext(repo.settings, Connection(""))
        async with context.opening(), _http_listener(context) as url, httpx.AsyncClient() as http:
            asking = asyncio.create_task(http.get(f"{url}/api/v1/count", timeout=None))
            await began.wait()
            await cancel_all([asking])
            await eventually(ended.is_set)
