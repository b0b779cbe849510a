"""Who else can get at the archive: other accounts, other namespaces and old cookies."""

import asyncio
import json
import os
import socket
import stat
from unittest import mock

import aiohttp
import grpc
import pytest

from dev.processes import eventually
from dev.stack.server import answers, free_port
from histvault import Archive
from histvault.errors import Forbidden
from histvault.runtime.tasks import cancel_all
from histvault.serving import peers, server
from histvault.serving.context import ServerContext
from histvault.settings import Settings
from histvault.temporal.connection import Connection
from histvault.temporal.rpc import WORKFLOW_SERVICE
from tests.support import made_up_history, made_up_key, store_runs

KEYS = [made_up_key(1, "shop"), made_up_key(2, "hr")]
NOBODY = 65534


@pytest.fixture
async def filled(embedded):
    async with embedded.repo() as repo:
        await store_runs(repo, {key: made_up_history(key) for key in KEYS})
    return embedded


async def test_the_setting_namespaces_holds_for_every_reader(filled):
    filled.configure('namespaces = ["shop"]')
    async with filled.serving() as served, aiohttp.ClientSession(served.http) as http:
        assert [
            run["namespace"] for run in (await (await http.get("/api/v1/runs")).json())["runs"]
        ] == ["shop"]
        assert (
            await http.get("/api/v1/run/history?namespace=hr&workflowId=made-up-2")
        ).status == 403
    with filled.environment():
        async with Archive.open() as archive:
            with pytest.raises(Forbidden):
                await archive.history(*KEYS[1])


async def test_stores_and_exports_with_payloads_are_their_owners_alone(embedded, tmp_path):
    for name in ("store", "lake"):
        (tmp_path / name).mkdir(0o755)
    embedded.env["HISTVAULT_STORE"] = str(tmp_path / "store")
    async with embedded.repo() as repo:
        await store_runs(repo, {KEYS[0]: made_up_history(KEYS[0])})
    await embedded.run("export", tmp_path / "lake", "--payloads")
    made = [path for name in ("store", "lake") for path in (tmp_path / name).rglob("*")]
    assert {stat.S_IMODE(path.stat().st_mode) for path in made} == {0o600, 0o700}


def test_a_connection_is_its_makers_only_while_it_is_open():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        with socket.create_connection(listener.getsockname()) as client:
            ends = client.getsockname(), client.getpeername()
            assert peers._account_of(*ends) == os.getuid()
        assert not peers.is_own_account(*ends)


async def test_without_tokens_another_account_is_refused(filled):
    settings = Settings(
        data_dir=str(filled.folder / "data"), http_port=free_port(), grpc_port=free_port()
    )
    serving = asyncio.create_task(server.serve(ServerContext(settings, Connection(""))))
    try:
        url = f"http://127.0.0.1:{settings.http_port}"
        await eventually(lambda: asyncio.to_thread(answers, f"{url}/api/v1/runs"))
        with mock.patch.object(peers, "_account_of", lambda *_: NOBODY - (os.getuid() == NOBODY)):
            async with aiohttp.request("GET", f"{url}/api/v1/runs") as reply:
                assert reply.status == 403
            async with grpc.aio.insecure_channel(f"127.0.0.1:{settings.grpc_port}") as channel:
                with pytest.raises(grpc.aio.AioRpcError, match="PERMISSION_DENIED"):
                    await channel.unary_unary(f"{WORKFLOW_SERVICE}GetSystemInfo")(
                        b"", wait_for_ready=True
                    )
    finally:
        await cancel_all([serving])


async def test_signing_out_ends_a_session_whose_cookie_is_no_token(filled):
    token = "a-token-of-enough-length"
    tokens = json.dumps([{"name": "support", "token": token, "permissions": ["shop:read"]}])
    async with (
        filled.serving(HISTVAULT_TOKENS=tokens) as served,
        aiohttp.ClientSession(served.http) as http,
    ):
        (cookie,) = (
            await http.post("/login", data={"token": token}, allow_redirects=False)
        ).cookies.values()
        copied = {"Cookie": f"{cookie.key}={cookie.value}"}
        assert (await http.get("/", headers=copied)).status == 200
        assert (
            await http.get("/api/v1/runs", headers={"Authorization": f"Bearer {cookie.value}"})
        ).status == 401
        await http.post("/logout", headers=copied)
        assert (await http.get("/", headers=copied)).status == 401
    assert '"action":"sign out"' in (filled.folder / "data/audit.jsonl").read_text()
