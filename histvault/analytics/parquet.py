"""Writing runs into one Parquet file per table."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import IO

import pyarrow.parquet as pq

from histvault.analytics.rows import Rows
from histvault.analytics.schemas import SCHEMAS
from histvault.filters.tree import Filter
from histvault.retrieval.codec import Codec
from histvault.storage.packs.histories import with_histories
from histvault.storage.packs.indexing import Parsed
from histvault.storage.packs.pending import PendingWork
from histvault.storage.repository import Repository

_EVENTS_PER_GROUP, _BYTES_PER_GROUP = 100_000, 64 * 1024 * 1024


async def write_tables(
    repo: Repository,
    where: Filter,
    outputs: Sequence[IO[bytes]],
    payloads: bool,
    codec: Codec | None,
    progress: Callable[[int], None],
) -> int:
    """The outputs are in the order of the tables. Returns the number of events."""
    rows = Rows(with_messages=repo.settings.index_failure_messages, with_payloads=payloads)
    events_written = held_bytes = 0
    pending = PendingWork(repo)
    with ExitStack() as files:
        writers = {
            table: files.enter_context(pq.ParquetWriter(output, schema, compression="zstd"))
            for output, (table, schema) in zip(outputs, SCHEMAS.items(), strict=True)
        }

        def write_rows() -> int:
            events = len(rows.rows["events"])
            for table, writer in writers.items():
                writer.write_table(rows.take(table))
            return events

        async for records in repo.catalog.scan(where):
            async for record, history in with_histories(repo, records):
                events = Parsed(history, outline_only=bool(record.archival.minimal)).events
                if events:
                    events.add_pending(await pending.of(record))
                if events and codec:
                    await codec.decode(record.namespace, events.all)
                rows.add(record, events)
                held_bytes += len(history) if payloads else 0
                if len(rows.rows["events"]) >= _EVENTS_PER_GROUP or held_bytes >= _BYTES_PER_GROUP:
                    events_written += await asyncio.to_thread(write_rows)
                    held_bytes = 0
            progress(len(records))
        return events_written + await asyncio.to_thread(write_rows)
