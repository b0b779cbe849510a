"""How long each command, endpoint, RPC, tool and page takes, on archives of every shape."""

import secrets
import sys
from functools import partial
from typing import Any, NamedTuple

import httpx
import temporalio.api.workflowservice.v1 as service
from mcp import Client as McpClient
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.operatorservice.v1 import ListSearchAttributesRequest
from temporalio.client import Client

from benchmarks.bench import Bench, Call, median_ms, process
from benchmarks.clones import fill_store
from benchmarks.upkeep import large_archive
from dev.processes import HISTVAULT
from dev.scripted import heavy_run, long_run

# None of these has an index of its own in SQLite.
_RARE_PHRASE = "FailureMessage CONTAINS 'no such failure'"
_BY_DURATION = "ORDER BY ExecutionDuration DESC"
# In no run, so a search for it reads them all.
_ABSENT = "no-such-text"


class Run(NamedTuple):
    namespace: str
    workflow_id: str


def commands(env: dict[str, str], run: Run) -> dict[str, Call]:
    of_all = ["count", "list --limit 100", "status", "fields", "report durations"]
    of_all += ["report failures", "compact --dry-run", "expire --dry-run", "verify --sample 1%"]
    of_all += ["attest", "hold list", "config", "doctor --role read"]
    of_one = ["describe", "explain", "show --last 100", "show -o json", "show --steps"]
    of_one += ["show --detailed", "erase --dry-run", "erase --dry-run --family", "rerun --dry-run"]
    which = "-n", run.namespace, "-w", run.workflow_id
    calls = {name: process(env, *HISTVAULT, *name.split()) for name in of_all}
    calls["sql"] = process(env, *HISTVAULT, "sql", "SELECT max(size_bytes) FROM events")
    calls["grep"] = process(env, *HISTVAULT, "grep", _ABSENT, exit_code=1)
    calls["dump -w"] = lambda: process(
        env, *HISTVAULT, "dump", f"{env['HISTVAULT_DATA_DIR']}-{secrets.token_hex(4)}", *which
    )()
    return calls | {name: process(env, *HISTVAULT, *name.split(), *which) for name in of_one}


def requests(http: httpx.AsyncClient, run: Run) -> dict[str, Call]:
    async def get(path: str, **parameters: str) -> None:
        (await http.get(path, params=parameters)).raise_for_status()

    which = {"namespace": run.namespace, "workflowId": run.workflow_id}
    calls: dict[str, Call] = {}
    for path in ("runs", "count", "status", "fields", "reports/durations"):
        calls[f"API {path}"] = partial(get, f"/api/v1/{path}")
    calls["API runs, rare phrase"] = partial(get, "/api/v1/runs", query=_RARE_PHRASE)
    calls["API runs, by duration"] = partial(get, "/api/v1/runs", query=_BY_DURATION)
    calls["API grep"] = partial(get, "/api/v1/grep", text=_ABSENT)
    for path in ("run", "run/history", "run/explanation", "run/payloads", "run/steps"):
        calls[f"API {path}"] = partial(get, f"/api/v1/{path}", **which)
    for path in ("/", "/search", "/reports"):
        calls[f"page {path}"] = partial(get, path)
    calls["page /search, words"] = partial(get, "/search", query=_ABSENT)
    calls["page /search, an id"] = partial(get, "/search", query=run.workflow_id)
    calls["page /grep"] = partial(get, "/grep", text=_ABSENT)
    calls["page /run/whole"] = partial(get, "/run/whole", event="1", **which)
    return calls | {
        f"page {path}": partial(get, path, **which) for path in ("/run", "/run/download")
    }


def rpcs(sdk: Client, run: Run) -> dict[str, Call]:
    handle, workflows = sdk.get_workflow_handle(run.workflow_id), sdk.workflow_service
    backwards = service.GetWorkflowExecutionHistoryReverseRequest(
        namespace=run.namespace, execution=WorkflowExecution(workflow_id=run.workflow_id)
    )
    attributes = ListSearchAttributesRequest(namespace=run.namespace)
    return {
        "gRPC list": lambda: sdk.list_workflows(page_size=100).fetch_next_page(),
        "gRPC count by status": partial(sdk.count_workflows, "GROUP BY ExecutionStatus"),
        "gRPC describe": handle.describe,
        "gRPC history": handle.fetch_history,
        "gRPC last page": partial(workflows.get_workflow_execution_history_reverse, backwards),
        "gRPC namespaces": partial(workflows.list_namespaces, service.ListNamespacesRequest()),
        "gRPC attributes": partial(sdk.operator_service.list_search_attributes, attributes),
    }


def tools(mcp: McpClient, run: Run) -> dict[str, Call]:
    async def call(name: str, arguments: dict[str, Any]) -> None:
        result = await mcp.call_tool(name, arguments)
        assert not result.is_error, result

    given: dict[str, dict[str, Any]] = {name: {} for name in ("search", "count", "fields")}
    given |= dict.fromkeys(("describe", "explain", "events", "payloads", "steps"), run._asdict())
    given |= {"report": {"name": "durations"}, "grep": {"text": _ABSENT}}
    return {f"MCP {name}": partial(call, name, arguments) for name, arguments in given.items()}


async def time_all(bench: Bench, env: dict[str, str], run: Run) -> dict[str, float]:
    """Each call is made once beforehand, which also exports the tables of the reports."""
    with bench.service(env, "serve", "--http-port=0", "--grpc-port=0") as server:
        sdk = await Client.connect((await server.listening()).grpc, namespace=run.namespace)
        async with (
            httpx.AsyncClient(base_url=server.http, timeout=120) as http,
            McpClient(f"{server.http}/mcp") as mcp,
        ):
            times = {}
            for name, call in (
                commands(env, run) | requests(http, run) | rpcs(sdk, run) | tools(mcp, run)
            ).items():
                await call()
                times[name] = await median_ms([call] * 3)
            return times


async def cloned(bench: Bench, backend: str, runs: int, namespaces: int = 1) -> dict[str, str]:
    env = bench.fresh(backend)
    await fill_store(bench, env, runs, namespaces)
    bench.command(env, "rebuild")
    return env


async def run(bench: Bench) -> None:
    # A rerun asks Temporal about the namespace.
    for name in ("shop", "shop-0"):
        await bench.client(name)
    client, existing = await bench.client("awkward")
    if not existing:
        await heavy_run(client, "45 MB")
        await long_run(client, "50,000 events")
    for backend in ("embedded", "distributed"):
        awkward, order = bench.fresh(backend), Run("shop", "order-7")
        bench.command(awkward, "archive", "-n", "awkward")
        cases = {
            "100 runs": (await cloned(bench, backend, 100), order),
            f"{bench.sizes[1]:,}": (await large_archive(bench, backend, bench.sizes[1]), order),
            "200 namespaces": (await cloned(bench, backend, 10_000, 200), Run("shop-0", "order-7")),
            **{name: (awkward, Run("awkward", name)) for name in ("45 MB", "50,000 events")},
        }
        columns = [await time_all(bench, *case) for case in cases.values()]
        bench.note(f"Each interface, {backend}, in ms")
        rows = [[name, *(round(each[name]) for each in columns)] for name in columns[0]]
        bench.table("|" + "|".join(cases), rows)

    env = await large_archive(bench, "embedded", bench.sizes[0])
    sdk_import = await median_ms(
        [process({}, sys.executable, "-c", "import temporalio.client")] * 9
    )
    for command in ("--help", "count"):
        ours = await median_ms([process(env, *HISTVAULT, command)] * 9)
        what = f"histvault {command} / importing the SDK ({sdk_import:.0f} ms)"
        bench.judge(what, ours / sdk_import, "<=", 1)
