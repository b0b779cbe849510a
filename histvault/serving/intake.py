"""Close events that arrive over HTTP: into Kafka where there is one, or else archived here."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import AsyncExitStack
from functools import partial

from histvault.consumers.archiver import Archiver
from histvault.errors import needs_extra
from histvault.model.close_event import CloseEvent
from histvault.model.record import WAITING_STATES, Record, State
from histvault.model.runs import Json
from histvault.storage.repository import Repository
from histvault.storage.writing import prepare_to_write
from histvault.temporal.client import Temporal
from histvault.temporal.connection import Connection

MAX_EVENTS = 1000
_POLL_SECONDS = 0.5


class Receipt(Json):
    """The state that a close event's run has reached."""

    run_id: str
    # QUEUED until a consumer has made a record.
    state: str


class Intake:
    """The receiver of close events over HTTP. It connects to Kafka or Temporal on first use."""

    def __init__(self, repo: Repository, connection: Connection, resources: AsyncExitStack) -> None:
        self._repo, self._connection, self._resources = repo, connection, resources
        self._send: Callable[[Sequence[CloseEvent]], Awaitable[None]] | None = None
        self._connecting = asyncio.Lock()

    async def _connect(self) -> Callable[[Sequence[CloseEvent]], Awaitable[None]]:
        settings, enter = self._repo.settings, self._resources.enter_async_context
        if not settings.kafka_brokers:
            await prepare_to_write(self._repo, adds_runs=True)
            return Archiver(self._repo, await enter(Temporal(self._connection, settings))).archive
        with needs_extra("kafka"):
            from histvault.kafka import Kafka
        kafka = Kafka(settings)
        await kafka.create_topics()
        await kafka.use_for(self._repo.archive_id)
        return partial(kafka.publish_events, await enter(kafka.producer()))

    async def accept(self, events: Sequence[CloseEvent], wait_seconds: float) -> list[Receipt]:
        clock = asyncio.get_running_loop().time
        deadline, by_digest = clock() + wait_seconds, {event.key.digest: event for event in events}
        records = await self._records(by_digest)
        # The scan has usually archived a run by the time that Temporal's hook asks for it.
        unsettled = {
            digest
            for digest, event in by_digest.items()
            if digest not in records
            or records[digest].state is not State.ARCHIVED
            or event.differs_from(records[digest])
        }
        if unsettled:
            async with self._connecting:
                self._send = self._send or await self._connect()
            await self._send([by_digest[digest] for digest in unsettled])
        pause = _POLL_SECONDS if self._repo.settings.kafka_brokers else 0
        while unsettled:
            await asyncio.sleep(min(pause, max(0, deadline - clock())))
            records |= await self._records(unsettled)
            waiting = {
                d for d in unsettled if d not in records or records[d].state in WAITING_STATES
            }
            unsettled, pause = waiting if clock() < deadline else set(), _POLL_SECONDS
        found = ((event, records.get(event.key.digest)) for event in events)
        return [
            Receipt(event.run_id, record.state if record else "QUEUED") for event, record in found
        ]

    async def _records(self, digests: Collection[str]) -> dict[str, Record]:
        return {
            digest: each.record for digest, each in (await self._repo.catalog.get(digests)).items()
        }
