"""Small helpers that several test files use."""

import asyncio
import json
import os
import struct
import subprocess
import uuid
from contextlib import asynccontextmanager
from datetime import UTC, datetime, timedelta

import msgspec
import pyarrow.parquet as pq
import temporalio.api.workflowservice.v1 as service
import zstandard
from aiohttp import web
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.enums.v1 import EventType
from temporalio.api.history.v1 import History
from temporalio.service import RPCError

from dev.processes import clean_env, eventually
from dev.scripted import complete, scripted_run
from dev.stack.server import free_port
from dev.stack.tools import temporal_cli
from histvault.filters.fields import select
from histvault.model.close_event import CloseEvent
from histvault.model.runs import Namespace, RunKey
from histvault.retrieval.erasure_plan import select_runs
from histvault.retrieval.searching import Search
from histvault.storage.packs.builder import PackBuilder
from histvault.storage.packs.copies import fresh_copy
from histvault.storage.packs.format import checksum_of
from histvault.storage.packs.indexing import Parsed
from histvault.storage.packs.packer import Packer
from histvault.storage.packs.reader import Pack, PackRef

NOON = datetime(2026, 3, 1, 12, tzinfo=UTC)


async def wait_until_listed(client, count):
    async def listed():
        return (await client.count_workflows("CloseTime IS NOT NULL")).count >= count

    await eventually(listed)


async def quick_runs(client, count, prefix="run", **start):
    """Closed runs that Temporal lists."""
    before = (await client.count_workflows("CloseTime IS NOT NULL")).count
    keys = [
        await scripted_run(client, f"{prefix}-{n}", [[complete()]], **start) for n in range(count)
    ]
    await wait_until_listed(client, before + count)
    return keys


async def delete_from_temporal(client, *keys):
    async def is_gone():
        try:
            await client.get_workflow_handle(key.workflow_id, run_id=key.run_id).describe()
        except RPCError:
            return not (await client.count_workflows(f"RunId = '{key.run_id}'")).count

    for key in keys:
        execution = WorkflowExecution(workflow_id=key.workflow_id, run_id=key.run_id)
        await client.workflow_service.delete_workflow_execution(
            service.DeleteWorkflowExecutionRequest(
                namespace=key.namespace, workflow_execution=execution
            )
        )
    for key in keys:  # noqa: B007
        await eventually(is_gone, 120)


async def temporal_says(address, *arguments):
    command = [temporal_cli(), *arguments, "--address", address]
    done = await asyncio.to_thread(subprocess.run, command, env=clean_env({}), capture_output=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.decode()


def serving_json(routes):
    """An HTTP server whose routes each take a request and return what JSON can hold."""

    async def handle(request):
        return web.json_response(await routes[request.path](request))

    return serving(handle)


@asynccontextmanager
async def serving(handle):
    runner, port = web.ServerRunner(web.Server(handle)), free_port()
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port).start()
    try:
        yield f"http://127.0.0.1:{port}"
    finally:
        await runner.cleanup()


def editing_replies(method, edit):
    """For a proxy. `edit` changes the reply to a request in place, or returns other bytes."""

    async def intercept(call):
        encoded = await call.forward()
        if call.method != method:
            return encoded
        request = getattr(service, f"{method}Request").FromString(call.request)
        reply = getattr(service, f"{method}Response").FromString(encoded)
        return edit(request, reply) or reply.SerializeToString()

    return intercept


def about(key):
    return "-n", key.namespace, "-w", key.workflow_id, "-r", key.run_id


def made_up_key(number, namespace="shop"):
    return RunKey(namespace, f"made-up-{number}", str(uuid.UUID(int=number + 1)))


def made_up_history(key, closed=NOON, workflow_type="MadeUp", version=0, padding=b""):
    history = History()
    first = history.events.add(
        event_id=1, event_type=EventType.EVENT_TYPE_WORKFLOW_EXECUTION_STARTED
    )
    first.event_time.FromDatetime(closed - timedelta(seconds=2))
    started = first.workflow_execution_started_event_attributes
    started.workflow_type.name, started.workflow_id = workflow_type, key.workflow_id
    started.input.payloads.add(data=padding)
    last = history.events.add(
        event_id=2, event_type=EventType.EVENT_TYPE_WORKFLOW_EXECUTION_COMPLETED
    )
    last.event_time.FromDatetime(closed)
    last.version = version
    last.workflow_execution_completed_event_attributes.SetInParent()
    return history.SerializeToString()


async def store_runs(repo, histories):
    """Puts histories, by key, into one pack per namespace and day."""
    async with Packer(repo) as packer:
        for key, history in histories.items():
            origin = Namespace(key.namespace)
            await packer.add(fresh_copy(repo, origin, CloseEvent(*key), Parsed(history), None))
    await repo.catalog.refresh()
    return packer


async def screenshot(page, name):
    """SCREENSHOTS=folder keeps what the browser tests saw."""
    if folder := os.environ.get("SCREENSHOTS"):
        await page.wait_for_timeout(1500)
        await page.screenshot(path=f"{folder}/{name}.png")


async def listing(store, prefix=""):
    return [each async for each in store.list(prefix)]


def edit_envelope(pack, change):
    """The pack with its envelope changed in place by `change`, and its framing made to fit."""
    (length,) = struct.unpack("<I", pack[-16:-12])
    envelope = json.loads(zstandard.decompress(pack[-16 - length : -16]))
    change(envelope)
    encoded = zstandard.compress(json.dumps(envelope).encode())
    header = struct.pack("<II", 0x184D2A5E, len(encoded) + 16)
    return pack[: -24 - length] + header + encoded + struct.pack("<I", len(encoded)) + pack[-12:]


async def objects_in(store):
    return {name: await store.get(name) for name, _ in await listing(store)}


def forged(pack, old, new):
    """The pack with other bytes in its histories, and every checksum in it made to match."""
    builder = PackBuilder((read := Pack(PackRef(None, "", len(pack)), pack)).envelope.origin)
    for entry, history in zip(read.envelope.runs, read.histories(), strict=True):
        edited = history.replace(old, new)
        builder.add(msgspec.structs.replace(entry, sha256=checksum_of(edited)), edited)
    return builder.finish()[1]


async def set_retention(client, period):
    request = service.UpdateNamespaceRequest(namespace=client.namespace)
    request.config.workflow_execution_retention_ttl.FromTimedelta(period)
    await client.workflow_service.update_namespace(request)


async def plan_of(repo, key):
    """The plan to erase one run."""
    selection = await select_runs(repo, Search(also=select([key.namespace], *key[1:])))
    return selection.plan


async def everything_written(site, *folders):
    """All bytes of the store, the catalog, the data folder and these folders, decompressed."""
    files = [
        path
        for folder in (site.folder / "data", *folders)
        for path in folder.rglob("*")
        if path.is_file()
    ]
    objects = {str(path): path.read_bytes() for path in files if path.suffix != ".parquet"}
    found = [
        str(pq.read_table(path).to_pylist()).encode() for path in files if path.suffix == ".parquet"
    ]
    async with site.repo("read") as repo:
        for store in repo.stores.values():
            objects |= await objects_in(store)
            objects |= {
                str(each): await store.get_version(each) for each in await store.old_versions("")
            }
    for name, data in objects.items():
        # Every zstd frame, the envelope's included.
        frames = data.split(zstandard.FRAME_HEADER)[1:] if ".zst" in name else []
        found += [
            name.encode(),
            data,
            *(zstandard.decompress(zstandard.FRAME_HEADER + part) for part in frames),
        ]
    if site.is_cluster:
        found.append(json.dumps(await site.opensearch("GET", "*/_search", size=10_000)).encode())
    return b"".join(found)
