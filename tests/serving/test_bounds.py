"""What one reader may take from the others."""

import asyncio
from unittest import mock

import pytest
from starlette.responses import Response

from dev.processes import eventually
from histvault.errors import BadInput, Outage
from histvault.filters.tree import all_of
from histvault.runtime import requests
from histvault.runtime.requests import HISTORY_BYTES, reserve_history, served_query, served_request
from histvault.runtime.tasks import cancel_all
from histvault.serving import middleware
from histvault.serving.context import ServerContext
from histvault.settings import Settings
from histvault.temporal.connection import Connection

ENDLESS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT count(*) FROM n"


async def test_large_histories_wait_for_room_and_small_ones_do_not(monkeypatch):
    async def read(size, until=None):
        async with served_request():
            await reserve_history(size)
            reading.append(size)
            await (until or asyncio.sleep(0))

    reading = []
    stalled = asyncio.create_task(read(HISTORY_BYTES, asyncio.Future()))
    await eventually(lambda: reading)
    with monkeypatch.context() as patch, pytest.raises(Outage, match="too many large"):
        patch.setattr(requests, "_QUEUE_SECONDS", 0)
        await read(2_000_000)
    waiting = asyncio.create_task(read(1_000_000))
    await read(1000)
    assert reading == [HISTORY_BYTES, 1000]
    await cancel_all([stalled])
    await waiting


async def test_long_searches_hold_up_no_short_one_and_end_at_the_limit(embedded, monkeypatch):
    def search(query):
        return query._database.execute(ENDLESS).fetchall()

    async with embedded.repo() as repo:
        long = [asyncio.create_task(repo.catalog._query(search)) for _ in range(5)]
        assert await repo.catalog.count(all_of()) == 0
        assert not any(each.done() for each in long)
        await cancel_all(long)
        monkeypatch.setattr(requests, "QUERY_SECONDS", 0.1)
        with pytest.raises(BadInput, match="limit"):
            async with served_request(), served_query():
                await repo.catalog._query(search)


async def test_a_reader_that_stalls_is_given_one_part_and_then_dropped(embedded, monkeypatch):
    async def stall(message):
        if message.get("body"):
            written.append(len(message["body"]))
            await asyncio.Future()

    monkeypatch.setattr(middleware, "WRITE_SECONDS", 0.1)
    context = ServerContext(Settings(data_dir=str(embedded.folder)), Connection(""))
    app = middleware.SecurityMiddleware(Response(bytes(30_000_000)), context, (), None)
    monkeypatch.setattr(app, "_admit", mock.AsyncMock())
    scope, written = {"type": "http", "method": "GET", "path": "/api/v1/run/history"}, []
    with pytest.raises(TimeoutError):
        await app(scope, asyncio.Future, stall)
    assert written == [middleware._WRITE_BYTES]
