"""The pipeline that handles each run by itself. As a program, it follows one namespace.

It is spared Kafka, enrichment and reconciliation, and is given histvault's own clients.
"""

import asyncio
import gzip
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from datetime import timedelta

import msgspec
from google.protobuf.json_format import MessageToDict
from temporalio.api.history.v1 import History

from histvault.model.close_event import CloseEvent
from histvault.model.times import EPOCH, now
from histvault.producers.listing import END_OF_TIME, Lister
from histvault.runtime.tasks import read_ahead
from histvault.settings import Settings, load_settings
from histvault.storage.catalogs.opensearch_client import OpenSearchClient
from histvault.storage.stores import open_store
from histvault.temporal.client import Temporal
from histvault.temporal.connection import load_connection

AT_ONCE = 32
_OVERLAP = timedelta(seconds=10)


@asynccontextmanager
async def per_run_pipeline(
    settings: Settings, temporal: Temporal
) -> AsyncIterator[Callable[[CloseEvent], Awaitable[None]]]:
    store, catalog = (
        open_store(settings.store, settings),
        OpenSearchClient(settings.catalog, settings),
    )

    async def archive(run: CloseEvent) -> None:
        path = f"/{settings.index}/_doc/{run.key.digest}"
        fields = msgspec.to_builtins(run)
        fields.pop("listed", None)
        await catalog.request("PUT", path, fields | {"state": "IN_PROGRESS"}, op_type="create")
        history = History.FromString(await temporal.history(run.key))
        name = f"{run.namespace}/{run.workflow_id}/{run.run_id}.json.gz"
        await store.put(name, gzip.compress(msgspec.json.encode(MessageToDict(history)), 6))
        await catalog.request("PUT", path, fields | {"state": "ARCHIVED", "storagePath": name})

    try:
        await store.create()
        strings = {"match_mapping_type": "string", "mapping": {"type": "keyword"}}
        body = {"mappings": {"dynamic_templates": [{"strings": strings}]}}
        await catalog.request("PUT", f"/{settings.index}", body)
        yield archive
    finally:
        await catalog.close()


async def follow(namespace: str) -> None:
    """It polls as often as histvault does, and prints how many runs it has archived."""
    settings, start, seen = load_settings(), EPOCH, set[str]()
    async with (
        Temporal(load_connection(), settings) as temporal,
        per_run_pipeline(settings, temporal) as archive,
    ):
        while True:
            began, lister = now(), Lister(temporal, namespace, system_workflows=False)
            async for page in lister.window(start, END_OF_TIME):
                new = [run for run in page if run.run_id not in seen]
                seen.update([run.run_id async for run, _ in read_ahead(new, archive, AT_ONCE)])
            print(len(seen), flush=True)
            start = began - _OVERLAP
            await asyncio.sleep(settings.poll_seconds - (now() - began).total_seconds())


if __name__ == "__main__":
    asyncio.run(follow(sys.argv[1]))
