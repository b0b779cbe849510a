"""From a run's close to its being found in OpenSearch, at ten closes a second."""

import asyncio
import secrets
import statistics
import time
from datetime import datetime

from benchmarks.archiving import consumers
from benchmarks.bench import Bench
from dev.samples import check_out, shop_worker
from histvault.runtime.tasks import run_all
from histvault.storage.stores import open_store

RATE, SECONDS = 10, 60


async def run(bench: Bench) -> None:
    bench.note(
        f"Close to searchable: {RATE} closes/s for {SECONDS} s, two consumers, freshness_seconds "
        "= 1"
    )
    name, total = f"latency-{secrets.token_hex(4)}", RATE * SECONDS
    client, _ = await bench.client(name)
    env = bench.stack.env(name) | {"HISTVAULT_FRESHNESS_SECONDS": "1"}
    delays: dict[str, float] = {}

    async def close_one(number: int) -> None:
        await asyncio.sleep(number / RATE)
        await check_out(client, number)

    async def watch() -> None:
        query = {"size": 200, "sort": {"archival.archivedAt": "desc"}, "_source": ["closeTime"]}
        async with bench.opensearch() as opensearch, asyncio.timeout(SECONDS + 120):
            while len(delays) < total:
                reply = await opensearch.request("POST", f"/{name}-archived/_search", query)
                for hit in reply["hits"]["hits"]:
                    closed = datetime.fromisoformat(hit["_source"]["closeTime"])
                    delays.setdefault(hit["_id"], time.time() - closed.timestamp())
                await asyncio.sleep(0.1)

    async with consumers(bench, env, 2), shop_worker(client):
        with bench.service(env, "produce", "-n", name) as producer:
            await producer.ready()
            await run_all([watch(), *map(close_one, range(total))])
    cuts = statistics.quantiles(delays.values(), n=100)
    figures = (cuts[49], cuts[98], max(delays.values()))
    settings = bench.settings(env)
    puts = len([each async for each in open_store(settings.store, settings).list()]) / total
    bench.table(
        "p50|p99|max|puts per run", [[*(f"{each:.2f} s" for each in figures), f"{puts:.2f}"]]
    )
    bench.judge("Close to searchable, p99", cuts[98], "<=", 5, " s")
